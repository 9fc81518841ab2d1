-- A bucket for all accounts. It follows didbot-budget's share.rs, which gives the rule.
--
-- The bucket is a named one in the host's set. Each account's usage is a counter beside it, with
-- the account's digest for a scope. Its payload is the usage and the time when that held.

-- luacheck: std lua51, read globals struct

local amount, named, set = require('amount'), require('named_bucket'), require('set')

---@type Kind
local shared = {}

local DAY, PARTS, MAX_USAGE, STEPS_TO_HALVE = 86400000000, 256, 2 ^ 49, 8
local USAGE_AT = 73

---The steps of decay from the time `since` until now. The counter's period is the step.
---@type fun(c: Counter, since: integer): integer
local function steps_since(c, since)
  return math.max(amount.divide(c.now, c.period)[1] - amount.divide(since, c.period)[1], 0)
end

---What is left of a usage that held at the time `since`.
---@type fun(c: Counter, parts: integer, since: integer): integer
local function decayed(c, parts, since)
  for _ = 1, steps_since(c, since) do
    parts = math.min(amount.divide(parts * 11, 12)[1], math.floor((parts + c.size * PARTS / 4) / 2))
    if parts < PARTS / 2 then return 0 end
  end
  return parts
end

---@type fun(c: Counter, parts: integer)
local function save_usage(c, parts)
  c.usage = math.max(0, math.min(parts, MAX_USAGE))
  local _, bits = math.frexp(c.usage)
  local steps = amount.divide(c.now, c.period)[1] + 1 + STEPS_TO_HALVE * math.max(bits - 7, 0)
  set.save(c.stored_usage, struct.pack('<dd', c.usage, c.now), c.usage > 0 and steps * c.period or 0)
end

function shared.open(c)
  c.stored_usage = set.load(c.set, c.scope, c.name, '\3')
  local payload = c.stored_usage.payload
  c.usage = payload and decayed(c, struct.unpack('<dd', payload)) or 0
  c.scope, c.max_debt = set.UNSCOPED, c.terms.burst[1] + 1
  named.open(c)
end

function shared.can_pay(c)
  local reserve = amount.convert(c.usage, c.usage + c.size * PARTS, { c.size, 0 })[1]
  local left = c.size - amount.rounded_up(amount.convert(c.bucket.refill, DAY, c.bucket.deficit))
  return math.min(c.amount + reserve, c.size) <= left
end

function shared.spend(c)
  named.spend(c)
  save_usage(c, c.usage + c.amount * PARTS)
end

function shared.refund(c)
  named.refund(c)
  local _, charged_at = struct.unpack('<dd', c.mark, USAGE_AT)
  save_usage(c, c.usage - math.floor(-c.amount * PARTS / 2 ^ steps_since(c, charged_at)))
end

function shared.record(c)
  return named.record(c) .. struct.pack('<dd', c.usage, c.now)
end

return shared
