-- What few calls need of the buckets: a refund, or a move to another budget.

-- luacheck: std lua51, read globals redis struct

local pack, unpack = struct.pack, struct.unpack

---Each amount is a time, with its drops in the field of the same name and `_drops`.
---@class Bucket
---@field refill integer
---@field burst integer
---@field lack integer what it is short of full
---@field excess integer what it lacked beyond a burst that was lowered
---@field refunded integer all the refunds of this epoch

-- Startup refuses a bucket that takes longer to fill.
local CENTURY = 3155760000000000

---@alias Arithmetic fun(refill: integer, a: integer, a_drops: integer, b: integer, b_drops: integer): integer, integer

---@type Arithmetic
local function plus(refill, a, a_drops, b, b_drops)
  local drops = a_drops + b_drops
  if drops >= refill then return a + b + 1, drops - refill end
  return a + b, drops
end

---@type Arithmetic never below 0
local function minus(refill, a, a_drops, b, b_drops)
  local time, drops = a - b, a_drops - b_drops
  if drops < 0 then time, drops = time - 1, drops + refill end
  if time < 0 then return 0, 0 end
  return time, drops
end

---@type fun(a: integer, a_drops: integer, b: integer, b_drops: integer): integer, integer
local function least(a, a_drops, b, b_drops)
  if a < b or (a == b and a_drops < b_drops) then return a, a_drops end
  return b, b_drops
end

---The same amount at another rate. It doubles and adds, as the product would pass 2^53.
---@type fun(from: integer, to: integer, time: integer, drops: integer): integer, integer
local function convert(from, to, time, drops)
  local step_drops, sum_drops = math.fmod(from, to), math.fmod(drops, to)
  local step, sum = (from - step_drops) / to, (drops - sum_drops) / to
  while time > 0 do
    if time % 2 == 1 then sum, sum_drops = plus(to, sum, sum_drops, step, step_drops) end
    step, step_drops = plus(to, step, step_drops, step, step_drops)
    time = math.floor(time / 2)
  end
  return least(sum, sum_drops, CENTURY, 0)
end

---Bucket 0 (ops) or 1 (bytes) of a state, as it stands at `now`.
---@type fun(state: string, which: integer, now: integer): Bucket
local function open(state, which, now)
  local b = { refunded = 0, refunded_drops = 0, excess = 0, excess_drops = 0 }
  local full_at, drops, refill, burst = unpack('<dddd', state, 25 + 32 * which)
  if #state > 88 then
    b.refunded, b.refunded_drops, b.excess, b.excess_drops = unpack('<dddd', state, 89 + 32 * which)
  end
  b.refill, b.burst = refill, burst
  b.lack, b.lack_drops = minus(refill, full_at, drops, now, 0)
  b.excess, b.excess_drops = minus(refill, b.excess, b.excess_drops, minus(refill, now, 0, full_at, drops))
  return b
end

---What it lacks beyond the new burst is set aside rather than forgiven. Otherwise two replicas
---with different bursts would hand an account the difference each time they took turns.
---@type fun(b: Bucket, refill: integer, burst: integer, burst_drops: integer)
local function change_budget(b, refill, burst, burst_drops)
  local owed, drops = convert(b.refill, refill, plus(b.refill, b.lack, b.lack_drops, b.excess, b.excess_drops))
  b.lack, b.lack_drops = least(owed, drops, burst, burst_drops)
  b.excess, b.excess_drops = minus(refill, owed, drops, b.lack, b.lack_drops)
end

---Gives back at most what the bucket lacked just after the charge, less the refill and the refunds
---of earlier charges since. `mark` is the bucket as the charge left it. The key `log` holds the
---position and the amount of the latest refunds, highest position first.
---@type fun(b: Bucket, mark: Bucket, cost: integer, cost_drops: integer, log: string, now: integer, expiry: string)
local function refund(b, mark, cost, cost_drops, log, now, expiry)
  local refill = b.refill
  local at, at_drops = plus(refill, now + mark.lack, mark.lack_drops, mark.refunded, mark.refunded_drops)
  local earlier, earlier_drops = minus(refill, b.refunded, b.refunded_drops, mark.refunded, mark.refunded_drops)
  local refunds, later = redis.pcall('MGET', log)[1] or '', 0
  while later < #refunds do
    local position, position_drops, time, drops = unpack('<dddd', refunds, later + 1)
    if position < at or (position == at and position_drops <= at_drops) then break end
    earlier, earlier_drops = minus(refill, earlier, earlier_drops, time, drops)
    later = later + 32
  end
  local time, drops = least(cost, cost_drops, minus(refill, mark.lack, mark.lack_drops, earlier, earlier_drops))
  if time + drops == 0 then return end
  b.lack, b.lack_drops = minus(refill, b.lack, b.lack_drops, time, drops)
  b.refunded, b.refunded_drops = plus(refill, b.refunded, b.refunded_drops, time, drops)
  refunds = refunds:sub(1, later) .. pack('<dddd', at, at_drops, time, drops) .. refunds:sub(later + 1)
  redis.pcall('SET', log, refunds:sub(1, 64 * 32), 'PXAT', expiry)
end

---Brings `state` to the request's budget, and refunds the charge that left the state `mark`.
---@param state string
---@param request string
---@param mark string?
---@param now integer
---@param key string
---@param expiry string
---@return integer epoch, Bucket ops, Bucket bytes, string amendments
return function(state, request, mark, now, key, expiry)
  local epoch = unpack('<d', state, 17)
  local buckets, is_new_epoch = {}, false
  for which = 0, 1 do
    local b = open(state, which, now)
    local refill, burst, burst_drops, cost, cost_drops = unpack('<ddddd', request, 25 + 40 * which)
    if refill ~= b.refill or burst ~= b.burst then
      change_budget(b, refill, burst, burst_drops)
      is_new_epoch = true
    elseif mark and unpack('<d', mark, 17) == epoch then
      refund(b, open(mark, which, now), cost, cost_drops, ('%s:%d:%d'):format(key, which, epoch), now, expiry)
      is_new_epoch = is_new_epoch or b.refunded > CENTURY
    end
    buckets[which] = b
  end
  local amendments = ''
  for which = 0, 1 do
    local b = buckets[which]
    -- A new epoch forgets the refunds so far, so earlier charges get nothing back.
    if is_new_epoch then b.refunded, b.refunded_drops = 0, 0 end
    amendments = amendments .. pack('<dddd', b.refunded, b.refunded_drops, b.excess, b.excess_drops)
  end
  return is_new_epoch and math.max(epoch + 1, now) or epoch, buckets[0], buckets[1], amendments
end
