-- A bucket for all accounts. It follows didbot-budget's share.rs, which gives the rule.
--
-- The bucket is a named one in the host's set. Each account's usage is a counter beside it, with
-- the account's digest for a scope. Its payload is `lasting`, the time when it changed, and `recent`.
-- The period of a charge is the step in which usage decays.

-- luacheck: std lua51, read globals struct

local amount, named, set = require('amount'), require('named_bucket'), require('set')
local min, max = math.min, math.max

---@alias Usage { lasting: integer, at: integer, recent: integer }

---@type Kind
local shared = {}

local DAY, PARTS, MAX_PARTS = 86400000000, 256, 2 ^ 49
local RECENT = 1024
local LASTING = 360 * RECENT
local SURPLUS = LASTING / 8
local CHANGED_AT = 81

---@type fun(whole: integer, numerator: integer, denominator: integer): integer
local function fraction(whole, numerator, denominator)
  return amount.convert(whole, denominator, { numerator, 0 })[1]
end

---@type fun(parts: integer, steps: integer, half_life: integer): integer
local function halved(parts, steps, half_life)
  local halvings = amount.divide(steps, half_life)
  parts = math.floor(parts / 2 ^ halvings[1])
  return parts - fraction(parts, halvings[2], 2 * half_life)
end

---@type fun(c: Counter, since: integer): integer
local function steps_since(c, since)
  return max(amount.divide(c.now, c.period)[1] - amount.divide(since, c.period)[1], 0)
end

---@type fun(c: Counter): integer
local function idle_at(c)
  if c.usage.lasting < PARTS / 2 then return 0 end
  local _, bits = math.frexp(c.usage.lasting)
  return c.usage.at + (bits - 7) * LASTING * c.period
end

---What is left of `lasting` and of `recent`.
---@type fun(c: Counter): integer, integer
local function decayed(c)
  if c.now >= idle_at(c) then return 0, 0 end
  local usage, quarter = c.usage, c.size * PARTS / 4
  local steps = steps_since(c, usage.at)
  local without_surplus = quarter + halved(max(usage.lasting - quarter, 0), steps, SURPLUS)
  return min(halved(usage.lasting, steps, LASTING), without_surplus), halved(usage.recent, steps, RECENT)
end

---@type fun(c: Counter): string
local function usage_text(c)
  return struct.pack('<ddd', c.usage.lasting, c.usage.at, c.usage.recent)
end

---@type fun(c: Counter, more_lasting: integer, more_recent: integer)
local function change_usage(c, more_lasting, more_recent)
  local lasting, recent = decayed(c)
  lasting, recent = max(0, min(lasting + more_lasting, MAX_PARTS)), max(0, min(recent + more_recent, MAX_PARTS))
  c.usage = { lasting = lasting, at = c.now, recent = recent }
  set.save(c.stored_usage, usage_text(c), idle_at(c))
end

function shared.open(c)
  c.stored_usage = set.load(c.set, c.scope, c.name, '\3')
  -- Numbers that were not stored are 0.
  local lasting, at, recent = struct.unpack('<ddd', (c.stored_usage.payload or '') .. string.rep('\0', 24))
  c.usage = { lasting = lasting, at = at, recent = recent }
  c.scope, c.max_debt = set.UNSCOPED, c.terms.burst[1] + 1
  named.open(c)
end

function shared.can_pay(c)
  local burst, lasting, recent = c.size * PARTS, decayed(c)
  local heavy = fraction(burst, 1, 6)
  lasting = min(lasting, heavy)
  local weight = lasting + fraction(fraction(lasting, lasting, heavy), min(100 * recent, 5 * burst), burst)
  local reserve = fraction(weight, c.size, weight + burst)
  local left = c.size - amount.rounded_up(amount.convert(c.bucket.refill, DAY, c.bucket.deficit))
  return min(c.amount + reserve, c.size) <= left
end

function shared.spend(c)
  named.spend(c)
  change_usage(c, c.amount * PARTS, c.amount * PARTS)
end

function shared.refund(c)
  named.refund(c)
  local taken, steps = min(-c.amount * PARTS, MAX_PARTS), steps_since(c, (struct.unpack('<d', c.mark, CHANGED_AT)))
  change_usage(c, -fraction(taken, max(SURPLUS - steps, 0), SURPLUS), -fraction(taken, max(RECENT - steps, 0), RECENT))
end

function shared.record(c)
  return named.record(c) .. usage_text(c)
end

return shared
