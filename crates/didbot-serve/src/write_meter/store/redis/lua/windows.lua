-- An account's windows, in a sorted set whose scores are all 0, so that it is ordered by bytes:
--
--   'i' idle_at scope                     a scope value, and when its last slot comes free
--   'w' scope window '\0' free_at serial  a slot that is taken
--
-- Numbers are big-endian doubles, which sort as their values do, and start with a byte below 255.

-- luacheck: std lua51, read globals redis struct

local call, pack, unpack = redis.call, struct.pack, struct.unpack

---@class Slot
---@field scope string the value's digest, or OWN
---@field log string what the members of this window and scope start with
---@field limit integer
---@field period integer

---@alias Slots { [integer]: Slot, max_scopes: integer }

local windows = {}

-- The scope of a window that is counted for the whole account.
local OWN = string.rep('\0', 16)
local LAST = '\255'

---@type fun(moment: integer): string
local function bytes(moment)
  return pack('>d', moment)
end

---@type fun(member: string): integer
local function free_at_of(member)
  return (unpack('>d', member, #member - 15))
end

---The last member that starts with `prefix` and is below `before`.
---@type fun(key: string, prefix: string, before: string?): string?
local function last(key, prefix, before)
  return call('ZREVRANGEBYLEX', key, '(' .. (before or prefix .. LAST), '[' .. prefix, 'LIMIT', '0', '1')[1]
end

---When the scope's last slot comes free, in any window; 0 if it has none.
---@type fun(key: string, scope: string): integer
local function idle_at(key, scope)
  local moment, member = 0, last(key, 'w' .. scope)
  while member do
    moment = math.max(moment, free_at_of(member))
    member = last(key, 'w' .. scope, member:sub(1, -17))
  end
  return moment
end

---Keeps the scope's 'i' member true across `change`.
---@type fun(key: string, scope: string, change: fun())
local function update(key, scope, change)
  if scope == OWN then return change() end
  call('ZREM', key, 'i' .. bytes(idle_at(key, scope)) .. scope)
  change()
  local moment = idle_at(key, scope)
  if moment > 0 then call('ZADD', key, '0', 'i' .. bytes(moment) .. scope) end
end

---What the slots that come free at one moment start with, and how many there are.
---@type fun(key: string, slot: Slot, free_at: integer): string, integer
local function twins(key, slot, free_at)
  local prefix = slot.log .. bytes(free_at)
  return prefix, call('ZLEXCOUNT', key, '[' .. prefix, '(' .. prefix .. LAST)
end

---If the slots' new scope values do not fit, how long until one that is in use goes idle; else 0.
---@type fun(key: string, slots: Slots, now: integer): integer
local function wait_for_room(key, slots, now)
  local seen, new = { [OWN] = true }, 0
  for _, slot in ipairs(slots) do
    if not seen[slot.scope] and idle_at(key, slot.scope) <= now then new = new + 1 end
    seen[slot.scope] = true
  end
  local in_use = '[i' .. bytes(now + 1)
  if new == 0 or call('ZLEXCOUNT', key, in_use, '(j') + new <= slots.max_scopes then return 0 end
  return unpack('>d', call('ZRANGEBYLEX', key, in_use, '(j', 'LIMIT', '0', '1')[1], 2) - now
end

---The slots of a request, and the position after them.
---@type fun(request: string, at: integer, count: integer): Slots, integer
function windows.read(request, at, count)
  local slots = {}
  slots.max_scopes, at = unpack('<d', request, at)
  for index = 1, count do
    local limit, period, scope, name
    limit, period, scope, name, at = unpack('<ddc16s', request, at)
    slots[index] = { scope = scope, log = 'w' .. scope .. name .. '\0', limit = limit, period = period }
  end
  return slots, at
end

---The longest wait, or 0, and the number of the slot that has it, or 0 for `max_scopes`.
---@type fun(key: string, slots: Slots, now: integer): integer, integer
function windows.check(key, slots, now)
  local longest, which = 0, 0
  for index, slot in ipairs(slots) do
    local from, to = '[' .. slot.log .. bytes(now + 1), '(' .. slot.log .. LAST
    local beyond = call('ZLEXCOUNT', key, from, to) - slot.limit
    if beyond >= 0 then
      local wait = free_at_of(call('ZRANGEBYLEX', key, from, to, 'LIMIT', ('%d'):format(beyond), '1')[1]) - now
      if wait > longest then longest, which = wait, index end
    end
  end
  local wait = wait_for_room(key, slots, now)
  if wait > longest then return wait, 0 end
  return longest, which
end

---Takes the slots. Returns when each comes free, packed, and the latest of those and `latest`.
---@type fun(key: string, slots: Slots, now: integer, latest: integer): string, integer
function windows.take(key, slots, now, latest)
  -- Each slot retires an idle scope value, so memory follows the values in use.
  for _, member in ipairs(call('ZRANGEBYLEX', key, '[i', '(i' .. bytes(now + 1), 'LIMIT', '0', #slots)) do
    local logs = 'w' .. member:sub(10)
    call('ZREM', key, member)
    call('ZREMRANGEBYLEX', key, '[' .. logs, '(' .. logs .. LAST)
  end
  local taken = ''
  for _, slot in ipairs(slots) do
    update(key, slot.scope, function()
      call('ZREMRANGEBYLEX', key, '[' .. slot.log, '(' .. slot.log .. bytes(now + 1))
      local free_at = now + slot.period
      local prefix, count = twins(key, slot, free_at)
      call('ZADD', key, '0', prefix .. bytes(count))
      taken, latest = taken .. pack('<d', free_at), math.max(latest, free_at)
    end)
  end
  return taken, latest
end

---Frees the slots for which `take` returned what `taken` holds from `at`.
---@type fun(key: string, slots: Slots, taken: string, at: integer)
function windows.give_back(key, slots, taken, at)
  for index, slot in ipairs(slots) do
    local prefix, count = twins(key, slot, (unpack('<d', taken, at + 8 * (index - 1))))
    if count > 0 then
      update(key, slot.scope, function() call('ZREM', key, prefix .. bytes(count - 1)) end)
    end
  end
end

return windows
