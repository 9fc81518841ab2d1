-- What few calls need of an account's ops and bytes: settling, a change of figures, or a reset.

-- luacheck: std lua51, read globals struct

local amount, bucket = require('amount'), require('bucket')

local account = {}

local EPOCH_AT = 17

---Bucket 0 (ops) or 1 (bytes) of an account's state.
---@type fun(state: string, which: integer, now: integer): Bucket
local function read_bucket(state, which, now)
  return bucket.read(state, 25 + 32 * which, 89 + 32 * which, now)
end

---@type fun(state: string): integer
function account.epoch(state)
  return (struct.unpack('<d', state, EPOCH_AT))
end

---Brings `state` to the request's figures, and settles the charge that left the state `step.mark`.
---@param state string
---@param terms_at integer where the terms of ops start in the request
---@param step Step
---@return integer epoch, Bucket ops, Bucket bytes, string histories
function account.amend(state, terms_at, step)
  local epoch, now, mark = account.epoch(state), step.now, step.mark
  local buckets, is_new_epoch = {}, step.is_reset
  for which = 0, 1 do
    local terms = bucket.read_terms(step.request, terms_at + 40 * which)
    local b = step.is_reset and bucket.full(terms, now) or read_bucket(state, which, now)
    local is_changed = bucket.change_figures(b, terms)
    if mark and not terms.is_refund then
      bucket.spend(b, terms.cost, bucket.YEAR)
    elseif mark and not is_changed and account.epoch(mark) == epoch then
      local log = ('%s:%d:%d'):format(step.key, which, epoch)
      bucket.refund(b, terms.cost, read_bucket(mark, which, now), log, step.expiry(step.idle_at))
    end
    is_new_epoch = is_new_epoch or is_changed or b.refunded[1] > amount.CENTURY
    buckets[which] = b
  end
  local ops, bytes = buckets[0], buckets[1]
  if is_new_epoch then
    -- It forgets the refunds so far, so charges from before it get nothing back.
    epoch, ops.refunded, bytes.refunded = math.max(epoch + 1, now), amount.ZERO, amount.ZERO
  end
  return epoch, ops, bytes, bucket.history_text(ops) .. bucket.history_text(bytes)
end

return account
