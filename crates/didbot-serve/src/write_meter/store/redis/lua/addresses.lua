-- The list of the addresses that have a key: a sorted set of their digests, by when they are idle.
-- No address is ever evicted, since that would give it a fresh burst.

-- luacheck: std lua51, read globals redis

local call = redis.call

local addresses = {}

---@type fun(key: string): string
local function digest_of(key)
  return key:sub(-32)
end

---Whether the address with this key is remembered, or fewer than `max` are.
---@type fun(list: string, key: string, max: integer, now: integer): boolean
function addresses.has_room(list, key, max, now)
  if tonumber(call('ZSCORE', list, digest_of(key)) or 0) > now then return true end
  return call('ZCOUNT', list, ('(%d'):format(now), '+inf') < max
end

---Returns when all are idle, unless none is left.
---@type fun(list: string, key: string, idle_at: integer, now: integer): integer?
function addresses.remember(list, key, idle_at, now)
  call('ZADD', list, ('%d'):format(idle_at), digest_of(key))
  -- Each write drops two that are idle, so memory follows the addresses in use.
  local idle = call('ZRANGEBYSCORE', list, '-inf', ('%d'):format(now), 'LIMIT', '0', '2')
  if idle[1] then call('ZREM', list, unpack(idle)) end
  return tonumber(call('ZRANGE', list, '-1', '-1', 'WITHSCORES')[2] or '')
end

return addresses
