-- What few calls need of an account's ops and bytes: settling, a change of figures, or a reset.

-- luacheck: std lua51, read globals struct

local amount, bucket = require('amount'), require('bucket')

local account = {}

local EPOCH_AT, REFUNDS_AT = 17, 153

---Bucket 0 (ops) or 1 (bytes) of an account's state.
---@type fun(state: string, which: integer, now: integer): Bucket
local function read_bucket(state, which, now)
  return bucket.read(state, 25 + 32 * which, 89 + 32 * which, now)
end

---The latest refunds of both buckets. They follow the histories, after the length of those of ops.
---@type fun(state: string): table<integer, string>
local function read_refunds(state)
  if #state < REFUNDS_AT then return { [0] = '', '' } end
  local length, at = struct.unpack('<d', state, REFUNDS_AT)
  return { [0] = state:sub(at, at + length - 1), state:sub(at + length) }
end

---@type fun(state: string): integer
function account.epoch(state)
  return (struct.unpack('<d', state, EPOCH_AT))
end

---Brings `state` to the request's figures, and settles the charge that left the state `step.mark`.
---@param state string
---@param terms_at integer where the terms of ops start in the request
---@param step Step
---@return integer epoch, Bucket ops, Bucket bytes, string histories, string refunds
function account.amend(state, terms_at, step)
  local epoch, now, mark = account.epoch(state), step.now, step.mark
  local buckets, refunds, is_new_epoch = {}, read_refunds(state), step.is_reset
  for which = 0, 1 do
    local terms = bucket.read_terms(step.request, terms_at + 40 * which)
    local b = step.is_reset and bucket.full(terms, now) or read_bucket(state, which, now)
    if mark then terms = bucket.settlement_terms(b, terms) end
    local is_changed = bucket.change_figures(b, terms)
    -- No charge so far has anything left in a full bucket.
    if not amount.is_less(amount.ZERO, b.deficit) then refunds[which] = '' end
    if mark and not terms.is_refund then
      bucket.spend(b, terms.cost, bucket.YEAR)
    elseif mark and not is_changed and account.epoch(mark) == epoch then
      refunds[which] = bucket.refund(b, terms.cost, read_bucket(mark, which, now), refunds[which])
    end
    is_new_epoch = is_new_epoch or is_changed or b.refunded[1] > amount.CENTURY
    buckets[which] = b
  end
  local ops, bytes = buckets[0], buckets[1]
  if is_new_epoch then
    -- It forgets the refunds so far, so charges from before it get nothing back.
    epoch, ops.refunded, bytes.refunded = math.max(epoch + 1, now), amount.ZERO, amount.ZERO
  end
  local has_refunds = not is_new_epoch and #refunds[0] + #refunds[1] > 0
  return epoch, ops, bytes, bucket.history_text(ops) .. bucket.history_text(bytes),
    has_refunds and struct.pack('<d', #refunds[0]) .. refunds[0] .. refunds[1] or ''
end

return account
