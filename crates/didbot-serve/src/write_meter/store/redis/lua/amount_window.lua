-- A window of ops or bytes. Its payload is pairs of an expiry and an amount, earliest first.
-- Times are rounded up to a hundredth of the period, so there are about a hundred pairs at most.

-- luacheck: std lua51, read globals struct

local amount, set = require('amount'), require('set')

---@type Kind
local window = {}

local PAIR, MOST = 16, 2 ^ 53 - 1

function window.open(c)
  local part = amount.rounded_up(amount.divide(c.period, 100))
  c.expiry = amount.rounded_up(amount.divide(c.now, part)) * part + c.period
  c.stored = set.load(c.set, c.scope, c.name, '\2')
  local pairs = c.stored.payload or ''
  -- From the latest back, so that the sum is exact until it passes the limit.
  local at = #pairs + 1
  c.used, c.wait = 0, 0
  while at > 1 do
    local expiry, spent = struct.unpack('<dd', pairs, at - PAIR)
    if expiry <= c.now then break end
    c.used, at = c.used + spent, at - PAIR
    if c.wait == 0 and c.used + c.amount > c.size then c.wait = expiry - c.now end
  end
  c.pairs = pairs:sub(at)
end

function window.can_pay(c)
  return c.wait == 0
end

---Adds the counter's amount, which is negative for a refund, to what expires at `expiry`.
---@type fun(c: Counter, expiry: integer)
local function add(c, expiry)
  local pairs, after = c.pairs, #c.pairs + 1
  while after > 1 and struct.unpack('<d', pairs, after - PAIR) > expiry do after = after - PAIR end
  local before, spent = after - 1, 0
  if after > 1 and struct.unpack('<d', pairs, after - PAIR) == expiry then
    before, spent = before - PAIR, struct.unpack('<d', pairs, after - PAIR / 2)
  end
  spent = math.min(spent + c.amount, MOST)
  pairs = pairs:sub(1, before) .. (spent > 0 and struct.pack('<dd', expiry, spent) or '') .. pairs:sub(after)
  c.idle_at = #pairs > 0 and struct.unpack('<d', pairs, #pairs + 1 - PAIR) or 0
  set.save(c.stored, pairs, c.idle_at)
end

function window.spend(c)
  add(c, c.expiry)
end

function window.refund(c)
  add(c, (struct.unpack('<d', c.mark)))
end

function window.record(c)
  return struct.pack('<ddd', c.expiry, c.wait, math.max(c.size - c.used, 0))
end

return window
