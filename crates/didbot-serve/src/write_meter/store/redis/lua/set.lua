-- Named limits are kept in a sorted set whose scores are all 0, so that it is ordered by bytes:
--
--   'b' state                                   the account's ops and bytes
--   'c' epoch                                   the account's last reset
--   'i' idle_at scope                           a scope value, and when all its counters are idle
--   'w' scope name '\0' idle_at serial          one call in a window of calls
--   'w' scope name tag payload idle_at 0        any other counter; its tag is '\1' to '\4'
--
-- These numbers are big-endian doubles, which sort as their values do and start below byte 255.

-- luacheck: std lua51, read globals redis struct

local call, pack, unpack = redis.call, struct.pack, struct.unpack

---@class Set
---@field key string
---@field now integer
---@field exists boolean whether the key may be read as a sorted set
---@field is_string boolean whether the key holds an account's state alone
---@field may_be_moving boolean whether the key's slot may be on its way to another node

local set = {
  -- The scope of a limit that is counted for the whole account.
  UNSCOPED = string.rep('\0', 16),
  LAST = '\255',
  NEEDS_SPARE_KEY = 'spare',
}

---@type fun(number: integer): string
function set.sortable(number)
  return pack('>d', number)
end

---@type fun(member: string): integer
function set.idle_at_of(member)
  return (unpack('>d', member, #member - 15))
end

---The last member that starts with `prefix` and is below `before`.
---@type fun(s: Set, prefix: string, before: string?): string?
local function last(s, prefix, before)
  if not s.exists then return nil end
  return call('ZREVRANGEBYLEX', s.key, '(' .. (before or prefix .. set.LAST), '[' .. prefix, 'LIMIT', '0', '1')[1]
end

---When all the counters of a scope are idle; 0 if it has none.
---@type fun(s: Set, scope: string): integer
local function scope_idle_at(s, scope)
  local moment, member = 0, last(s, 'w' .. scope)
  while member do
    moment = math.max(moment, set.idle_at_of(member))
    member = last(s, 'w' .. scope, member:sub(1, -17))
  end
  return moment
end

---When all its counters are idle.
---@type fun(s: Set): integer
function set.idle_at(s)
  local scope = last(s, 'i')
  return math.max(scope_idle_at(s, set.UNSCOPED), scope and unpack('>d', scope, 2) or 0)
end

---The epoch of the account's last reset, or 0.
---@type fun(s: Set): integer
function set.reset_epoch(s)
  local member = last(s, 'c')
  return member and unpack('>d', member, 2) or 0
end

---@type fun(s: Set, epoch: integer)
function set.reset(s, epoch)
  if not s.exists then return end
  call('ZREMRANGEBYLEX', s.key, '[c', '+')
  call('ZADD', s.key, '0', 'c' .. set.sortable(epoch))
end

---@type fun(s: Set, member: string)
function set.add(s, member)
  if s.is_string then
    -- A slot that is moving away would not take the key back. Nothing has been written so far.
    if s.may_be_moving then error(set.NEEDS_SPARE_KEY, 0) end
    call('DEL', s.key)
  end
  s.exists, s.is_string = true, false
  call('ZADD', s.key, '0', member)
end

---Keeps the scope's 'i' member true across `change`.
---@type fun(s: Set, scope: string, change: fun())
function set.update(s, scope, change)
  if scope == set.UNSCOPED then return change() end
  if s.exists then
    -- Each change drops one idle scope value, so memory follows the values in use.
    local idle = call('ZRANGEBYLEX', s.key, '[i', '(i' .. set.sortable(s.now + 1), 'LIMIT', '0', '1')[1]
    if idle then
      local counters = 'w' .. idle:sub(10)
      call('ZREM', s.key, idle)
      call('ZREMRANGEBYLEX', s.key, '[' .. counters, '(' .. counters .. set.LAST)
    end
    call('ZREM', s.key, 'i' .. set.sortable(scope_idle_at(s, scope)) .. scope)
  end
  change()
  local moment = scope_idle_at(s, scope)
  if moment > 0 then set.add(s, 'i' .. set.sortable(moment) .. scope) end
end

---A counter that is one member.
---@class Stored
---@field set Set
---@field scope string
---@field prefix string
---@field member string?
---@field payload string? nothing if the counter is idle
---@field idle_at integer

---@type fun(s: Set, scope: string, name: string, tag: string): Stored
function set.load(s, scope, name, tag)
  local prefix = 'w' .. scope .. name .. tag
  -- A payload can start with any byte, so the range ends at the next tag.
  local member = last(s, prefix, prefix:sub(1, -2) .. string.char(tag:byte() + 1))
  local idle_at = member and set.idle_at_of(member) or 0
  local payload = idle_at > s.now and member:sub(#prefix + 1, -17) or nil
  return { set = s, scope = scope, prefix = prefix, member = member, payload = payload, idle_at = idle_at }
end

---@type fun(stored: Stored, payload: string, idle_at: integer)
function set.save(stored, payload, idle_at)
  local s = stored.set
  if not stored.member and idle_at <= s.now then return end
  set.update(s, stored.scope, function()
    if stored.member then call('ZREM', s.key, stored.member) end
    if idle_at > s.now then set.add(s, stored.prefix .. payload .. pack('>dd', idle_at, 0)) end
  end)
end

---If the new ones among `scopes` do not fit, how long until one that is in use goes idle; else 0.
---@type fun(s: Set, scopes: table<string, true>, max_scopes: integer): integer
function set.wait_for_room(s, scopes, max_scopes)
  if not s.exists then return 0 end
  local new = 0
  for scope in pairs(scopes) do
    if scope ~= set.UNSCOPED and scope_idle_at(s, scope) <= s.now then new = new + 1 end
  end
  local in_use = '[i' .. set.sortable(s.now + 1)
  if new == 0 or call('ZLEXCOUNT', s.key, in_use, '(j') + new <= max_scopes then return 0 end
  return unpack('>d', call('ZRANGEBYLEX', s.key, in_use, '(j', 'LIMIT', '0', '1')[1], 2) - s.now
end

return set
