-- Answers the request ARGV[n] about the account KEYS[n], for each n. wire.rs has the layouts.
--
-- An amount is two numbers: the whole microseconds that refill it, and the drops left over, which
-- are fewer than one microsecond refills. The meter does the division, so a charge only adds and
-- compares, and every number stays below 2^53, where doubles are exact.
--
-- An account is one key, because Cluster turns away a script with several while their slot moves.
-- The key is a string that holds the account's state. Once a window is spent it is a sorted set,
-- whose first member is 'b' and that state.

-- luacheck: std lua51, read globals redis struct KEYS ARGV amend_lua windows_lua

local call, pack, read, format = redis.call, struct.pack, struct.unpack, string.format
local amend, windows -- Made when they are first needed.

local CHARGE, REFUND = 1, 2
local STATE, STATE_BYTES = '<ddddddddddd', 88
-- A clock that is not the store's may stand still, so its keys outlast it by ten minutes.
local GRACE = 600000000

local time = call('TIME')
local store_now = time[1] * 1000000 + time[2]

---When a bucket would be full after paying, or nothing if it cannot pay.
---@type fun(now: integer, full_at: integer, drops: integer, refill: integer, ...: integer): integer?, integer?
local function pay(now, full_at, drops, refill, burst, burst_drops, cost, cost_drops)
  if cost + cost_drops == 0 then return full_at, drops end
  full_at, drops = full_at + cost, drops + cost_drops
  if drops >= refill then full_at, drops = full_at + 1, drops - refill end
  local lack = full_at - now
  if lack < burst or (lack == burst and drops <= burst_drops) then return full_at, drops end
end

---Decides on one request. `state` is the key's value if that is a string. A store's throughput is
---this function's, so the common path makes no table and one string.
---@type fun(key: string, request: string, state: string|false): string
local function decide(key, request, state)
  local verb, now, slot_count,
    ops_refill, ops_burst, ops_burst_drops, ops_cost, ops_cost_drops,
    bytes_refill, bytes_burst, bytes_burst_drops, bytes_cost, bytes_cost_drops,
    rest = read('<ddddddddddddd', request)
  local to_store_time = 0
  if now < 0 then now = store_now else to_store_time = store_now - now + GRACE end

  local slots
  if slot_count > 0 then
    windows = windows or windows_lua()
    slots, rest = windows.read(request, rest, slot_count)
  end
  local member = not state and call('ZRANGE', key, '0', '0')[1]
  if member then state = member:sub(2) end

  local idle_at, epoch, ops_at, ops_drops, bytes_at, bytes_drops = now, now, now, 0, now, 0
  local is_changed, amendments, excess = false, nil, 0
  if state then
    local _, ops_was, ops_burst_was, bytes_was, bytes_burst_was
    _, idle_at, epoch, ops_at, ops_drops, ops_was, ops_burst_was,
      bytes_at, bytes_drops, bytes_was, bytes_burst_was = read(STATE, state)
    if ops_at < now then ops_at, ops_drops = now, 0 end
    if bytes_at < now then bytes_at, bytes_drops = now, 0 end
    is_changed = verb == REFUND or ops_was ~= ops_refill or ops_burst_was ~= ops_burst
      or bytes_was ~= bytes_refill or bytes_burst_was ~= bytes_burst
    if is_changed or #state > STATE_BYTES then
      amend = amend or amend_lua()
      local mark = verb == REFUND and request:sub(rest + 8 * slot_count) or nil
      local ops, bytes
      epoch, ops, bytes, amendments = amend(state, request, mark, now, key, format('%d', (idle_at + to_store_time) / 1000 + 1))
      ops_at, ops_drops, bytes_at, bytes_drops = now + ops.lack, ops.lack_drops, now + bytes.lack, bytes.lack_drops
      excess = math.max(ops.excess, bytes.excess)
    end
  end

  local wait, which = 0, 0
  if slots and member then
    if verb == REFUND then
      windows.give_back(key, slots, request, rest)
    else
      wait, which = windows.check(key, slots, now)
    end
  end

  local is_paid, taken = false, nil
  if verb == CHARGE and wait == 0 then
    local ops, ops_paid = pay(now, ops_at, ops_drops, ops_refill, ops_burst, ops_burst_drops, ops_cost, ops_cost_drops)
    local bytes, bytes_paid =
      pay(now, bytes_at, bytes_drops, bytes_refill, bytes_burst, bytes_burst_drops, bytes_cost, bytes_cost_drops)
    if ops and bytes then
      is_paid, ops_at, ops_drops, bytes_at, bytes_drops = true, ops, ops_paid, bytes, bytes_paid
      if slots then
        if state and not member then
          -- A slot that is moving away takes no new key. Fail on another before this one is gone.
          call('MGET', key .. '-')
          call('DEL', key)
        end
        taken, idle_at = windows.take(key, slots, now, idle_at)
      end
    end
  end

  -- It never moves back, as a refund must see the other refunds since its charge.
  local full_at = (ops_at > bytes_at and ops_at or bytes_at) + (ops_drops + bytes_drops > 0 and 1 or 0) + excess
  if full_at > idle_at then idle_at = full_at end
  state = pack(STATE, now, idle_at, epoch, ops_at, ops_drops, ops_refill, ops_burst,
    bytes_at, bytes_drops, bytes_refill, bytes_burst)
  if amendments then state = state .. amendments end
  if (is_paid or is_changed) and idle_at > now then
    local expiry = format('%d', (idle_at + to_store_time) / 1000 + 1)
    if member or taken then
      -- In this order the set is never empty, which would delete it.
      if call('ZADD', key, '0', 'b' .. state) == 1 and member then call('ZREM', key, member) end
      call('PEXPIREAT', key, expiry)
    else
      call('SET', key, state, 'PXAT', expiry)
    end
  end
  if not is_paid then return pack('<ddd', -1, wait, which) .. state end
  return taken and taken .. state or state
end

local keys, requests, seen = KEYS, ARGV, {}
-- Each state makes way for its answer.
local list = call('MGET', unpack(keys))
for n = 1, #keys do
  local key = keys[n]
  if seen[key] then list[n] = call('MGET', key)[1] end
  seen[key] = true
  -- One account's failure is no other's.
  local is_ok, answer = pcall(decide, key, requests[n], list[n])
  list[n] = is_ok and answer or { err = type(answer) == 'table' and answer.err or answer }
end
return list
