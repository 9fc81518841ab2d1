-- A bucket whose charges can be settled, and whose figures can change. It follows memory/bucket.rs,
-- which gives the reasons.

-- luacheck: std lua51, read globals struct

local amount = require('amount')
local plus, minus, least, ZERO = amount.plus, amount.minus, amount.least, amount.ZERO
local pack, unpack = struct.pack, struct.unpack

---@class Bucket
---@field now integer
---@field refill integer
---@field time_to_fill integer
---@field deficit Amount
---@field refunded Amount all the refunds of this epoch
---@field excess Amount what was spent beyond a burst that was then lowered

---What a request asks of a bucket.
---@class Terms
---@field refill integer
---@field burst Amount
---@field cost Amount
---@field is_refund boolean?

local bucket = { YEAR = 365 * 86400000000 }

local REMEMBERED_BYTES = 64 * 32

---@type fun(request: string, at: integer): Terms, integer
function bucket.read_terms(request, at)
  local refill, burst, burst_rest, cost, cost_rest, after = unpack('<ddddd', request, at)
  local terms = { refill = refill, burst = { burst, burst_rest }, cost = { math.abs(cost), math.abs(cost_rest) } }
  terms.is_refund = cost + cost_rest < 0
  return terms, after
end

---@type fun(terms: Terms, now: integer): Bucket
function bucket.full(terms, now)
  local refill, time_to_fill = terms.refill, terms.burst[1]
  return { now = now, refill = refill, time_to_fill = time_to_fill, deficit = ZERO, refunded = ZERO, excess = ZERO }
end

---A stored bucket as it stands at `now`. Its history may lie past the end of `text`.
---@type fun(text: string, level_at: integer, history_at: integer, now: integer): Bucket
function bucket.read(text, level_at, history_at, now)
  local time, rest, refill, time_to_fill = unpack('<dddd', text, level_at)
  local full_at, moment = { time, rest }, { now, 0 }
  local b = { now = now, refill = refill, time_to_fill = time_to_fill, refunded = ZERO, excess = ZERO }
  b.deficit = minus(refill, full_at, moment)
  if history_at <= #text then
    local refunded, refunded_rest, excess, excess_rest = unpack('<dddd', text, history_at)
    b.refunded = { refunded, refunded_rest }
    b.excess = minus(refill, { excess, excess_rest }, minus(refill, moment, full_at))
  end
  return b
end

---@type fun(b: Bucket): string
function bucket.level_text(b)
  return pack('<dddd', b.now + b.deficit[1], b.deficit[2], b.refill, b.time_to_fill)
end

---@type fun(b: Bucket): string
function bucket.history_text(b)
  return pack('<dddd', b.refunded[1], b.refunded[2], b.excess[1], b.excess[2])
end

---@type fun(b: Bucket, terms: Terms): boolean
local function has_figures(b, terms)
  return b.refill == terms.refill and b.time_to_fill == terms.burst[1]
end

---A settlement has the figures of its charge, and must not bring them back. So if something is spent
---at other figures, this gives its terms at those, with no refund.
---@type fun(b: Bucket, terms: Terms): Terms
function bucket.settlement_terms(b, terms)
  if has_figures(b, terms) or not amount.is_less(ZERO, plus(b.refill, b.deficit, b.excess)) then return terms end
  local cost = terms.is_refund and ZERO or amount.convert(terms.refill, b.refill, terms.cost)
  return { refill = b.refill, burst = { b.time_to_fill, 0 }, cost = least(cost, { amount.CENTURY, 0 }) }
end

---Moves to the figures of `terms`, and says whether they differ. The caller then starts an epoch.
---@type fun(b: Bucket, terms: Terms): boolean
function bucket.change_figures(b, terms)
  if has_figures(b, terms) then return false end
  local spent = amount.convert(b.refill, terms.refill, plus(b.refill, b.deficit, b.excess))
  spent = least(spent, { amount.CENTURY, 0 })
  b.refill, b.time_to_fill, b.deficit = terms.refill, terms.burst[1], least(spent, terms.burst)
  b.excess = minus(b.refill, spent, b.deficit)
  return true
end

---@type fun(b: Bucket, terms: Terms): boolean
function bucket.can_pay(b, terms)
  return not amount.is_less(terms.burst, plus(b.refill, b.deficit, terms.cost))
end

---Spends as much of `cost` as leaves a debt of at most `max_debt` microseconds.
---@type fun(b: Bucket, cost: Amount, max_debt: integer)
function bucket.spend(b, cost, max_debt)
  local most = { b.time_to_fill + max_debt, 0 }
  if amount.is_less(b.deficit, most) then b.deficit = least(plus(b.refill, b.deficit, cost), most) end
end

---Gives back at most the deficit just after the charge, less the refill and the refunds of earlier
---charges since. `mark` is the bucket as that charge left it.
---
---`refunds` holds the position and the amount of the latest refunds, highest position first. It is
---returned with this one in it. A refund that it lacks counts as an earlier one, which errs low.
---@type fun(b: Bucket, cost: Amount, mark: Bucket, refunds: string): string
function bucket.refund(b, cost, mark, refunds)
  local refill = b.refill
  local position = plus(refill, plus(refill, mark.deficit, { b.now, 0 }), mark.refunded)
  local earlier = minus(refill, b.refunded, mark.refunded)
  local later = 0
  while later < #refunds do
    local at, at_rest, time, rest = unpack('<dddd', refunds, later + 1)
    if not amount.is_less(position, { at, at_rest }) then break end
    earlier, later = minus(refill, earlier, { time, rest }), later + 32
  end
  local back = least(cost, minus(refill, mark.deficit, earlier))
  if not amount.is_less(ZERO, back) then return refunds end
  b.deficit, b.refunded = minus(refill, b.deficit, back), plus(refill, b.refunded, back)
  local entry = pack('<dddd', position[1], position[2], back[1], back[2])
  return (refunds:sub(1, later) .. entry .. refunds:sub(later + 1)):sub(1, REMEMBERED_BYTES)
end

return bucket
