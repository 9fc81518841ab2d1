-- A window of calls. It is exact, with one member for each call. A weight of 3 is three members.

-- luacheck: std lua51, read globals redis struct

local set = require('set')
local call, sortable, LAST = redis.call, set.sortable, set.LAST

---@type Kind
local window = {}

---What the members that expire at one moment start with, and how many there are.
---@type fun(c: Counter, expiry: integer): string, integer
local function expiring_at(c, expiry)
  local prefix = c.prefix .. sortable(expiry)
  return prefix, c.set.exists and call('ZLEXCOUNT', c.set.key, '[' .. prefix, '(' .. prefix .. LAST) or 0
end

function window.open(c)
  c.prefix, c.expiry, c.used, c.wait = 'w' .. c.scope .. c.name .. '\0', c.now + c.period, 0, 0
  if not c.set.exists then return end
  local from, to = '[' .. c.prefix .. sortable(c.now + 1), '(' .. c.prefix .. LAST
  c.used = call('ZLEXCOUNT', c.set.key, from, to)
  local beyond = c.used + c.amount - c.size
  if beyond > 0 then
    local last_to_go = call('ZRANGEBYLEX', c.set.key, from, to, 'LIMIT', ('%d'):format(beyond - 1), '1')[1]
    c.wait = set.idle_at_of(last_to_go) - c.now
  end
end

function window.can_pay(c)
  return c.wait == 0
end

function window.spend(c)
  set.update(c.set, c.scope, function()
    if c.set.exists then call('ZREMRANGEBYLEX', c.set.key, '[' .. c.prefix, '(' .. c.prefix .. sortable(c.now + 1)) end
    local prefix, count = expiring_at(c, c.expiry)
    for serial = count, count + c.amount - 1 do set.add(c.set, prefix .. sortable(serial)) end
  end)
  c.idle_at = c.expiry
end

function window.refund(c)
  local prefix, count = expiring_at(c, (struct.unpack('<d', c.mark)))
  if count == 0 then return end
  set.update(c.set, c.scope, function()
    local from = prefix .. sortable(math.max(count + c.amount, 0))
    call('ZREMRANGEBYLEX', c.set.key, '[' .. from, '(' .. prefix .. LAST)
  end)
end

function window.record(c)
  return struct.pack('<ddd', c.expiry, c.wait, math.max(c.size - c.used, 0))
end

return window
