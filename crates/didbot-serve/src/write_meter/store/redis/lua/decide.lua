-- Answers each request in ARGV, after a first argument that is '1' if the store is sharded.
-- wire.rs has the layouts, and amount.lua says what an amount is.
--
-- An account is one key, because Cluster turns away a script with several while their slot moves.
-- The key is a string that holds the state of its ops and bytes. Once a named limit is spent it is
-- a sorted set, whose first member is 'b' and that state. Shared buckets are in the host's key.
-- The script touches no key but those in KEYS.

-- luacheck: std lua51, read globals redis struct KEYS ARGV

local call, pack, read, format = redis.call, struct.pack, struct.unpack, string.format

local CHARGE, SETTLE, RESET = 1, 2, 3
local ACCOUNT_KEY, HOST_KEY, SPARE_KEY, ADDRESSES_KEY = 1, 2, 4, 8
local TERMS_AT, MORE_AT = 19, 99
local STATE, STATE_BYTES = '<ddddddddddd', 88
-- A clock that is not the store's may stand still, so its keys outlast it by ten minutes.
local GRACE = 600000000

local time = call('TIME')
local store_now = time[1] * 1000000 + time[2]

---What the other modules know of a request.
---@class Step
---@field request string
---@field now integer
---@field expiry fun(moment: integer): string the store's Unix milliseconds, just after a moment
---@field mark string? the account's state as of the charge that is settled
---@field is_reset boolean
---@field is_settlement boolean

---When a bucket would be full after paying, or nothing if it cannot pay.
---@type fun(now: integer, full_at: integer, rest: integer, refill: integer, ...: integer): integer?, integer?
local function pay(now, full_at, rest, refill, burst, burst_rest, cost, cost_rest)
  full_at, rest = full_at + cost, rest + cost_rest
  if rest >= refill then full_at, rest = full_at + 1, rest - refill end
  local deficit = full_at - now
  if deficit < burst or (deficit == burst and rest <= burst_rest) then return full_at, rest end
end

---@type fun(moment: integer, to_store_time: integer): string
local function expiry(moment, to_store_time)
  return format('%d', (moment + to_store_time) / 1000 + 1)
end

---Decides on one request. `state` is the value of the account's key if that is a string. A store's
---throughput is this function's, so a charge of ops and bytes alone makes no table and one string.
---@param request string
---@param key string?
---@param state string|false|nil
---@param host_key string?
---@param addresses_key string?
---@param may_be_moving boolean
---@return string
local function decide(request, key, state, host_key, addresses_key, may_be_moving)
  local verb, now, count,
    ops_refill, ops_burst, ops_burst_rest, ops_cost, ops_cost_rest,
    bytes_refill, bytes_burst, bytes_burst_rest, bytes_cost, bytes_cost_rest = read('<Bdddddddddddd', request, 2)
  local to_store_time = 0
  if now < 0 then now = store_now else to_store_time = store_now - now + GRACE end
  if addresses_key then
    local max = read('<d', request, #request - 7)
    request = request:sub(1, -9)
    if verb < SETTLE and not require('addresses').has_room(addresses_key, key, max, now) then return 'full' end
  end

  local member = key and not state and call('ZRANGE', key, '0', '0')[1]
  if member then state = member:sub(2) end
  local own = (count > 0 or verb == RESET) and {
    key = key, now = now, exists = member and true, is_string = state and not member, may_be_moving = may_be_moving,
  }
  if not state and key and verb == SETTLE then
    state = pack(STATE, now, now, now, now, 0, ops_refill, ops_burst, now, 0, bytes_refill, bytes_burst)
  end

  local idle_at, epoch, ops_at, ops_rest, bytes_at, bytes_rest = now, now, now, 0, now, 0
  local is_changed = false
  if state then
    local _, ops_was, ops_burst_was, bytes_was, bytes_burst_was
    _, idle_at, epoch, ops_at, ops_rest, ops_was, ops_burst_was,
      bytes_at, bytes_rest, bytes_was, bytes_burst_was = read(STATE, state)
    if ops_at < now then ops_at, ops_rest = now, 0 end
    if bytes_at < now then bytes_at, bytes_rest = now, 0 end
    is_changed = verb >= SETTLE or ops_was ~= ops_refill or ops_burst_was ~= ops_burst
      or bytes_was ~= bytes_refill or bytes_burst_was ~= bytes_burst
  end
  local is_amended = is_changed or (state and #state > STATE_BYTES)

  local step, counters, list
  if is_amended or count > 0 then
    step = { request = request, now = now, is_reset = verb == RESET, is_settlement = verb == SETTLE }
    step.expiry = function(moment) return expiry(moment, to_store_time) end
    local mark_at = MORE_AT
    if count > 0 then
      counters = require('counters')
      list, mark_at = counters.read(step, MORE_AT, count, own, host_key)
      counters.open(list)
    end
    if verb == SETTLE then step.mark = request:sub(mark_at) end
  end

  local histories, refunds, excess = nil, '', 0
  if is_amended then
    local ops, bytes
    epoch, ops, bytes, histories, refunds = require('account').amend(state, TERMS_AT, step)
    ops_at, ops_rest = now + ops.deficit[1], ops.deficit[2]
    bytes_at, bytes_rest = now + bytes.deficit[1], bytes.deficit[2]
    ops_refill, ops_burst, bytes_refill, bytes_burst = ops.refill, ops.time_to_fill, bytes.refill, bytes.time_to_fill
    excess = math.max(ops.excess[1], bytes.excess[1])
  end

  local is_paid, scopes_wait, records = verb == CHARGE, 0, nil
  if verb == SETTLE and list then
    counters.settle(list, require('account').epoch(step.mark))
  elseif verb == RESET then
    require('set').reset(own, epoch)
  elseif list then
    is_paid, scopes_wait = counters.check(list)
    is_paid = is_paid and verb == CHARGE
  end
  if is_paid then
    local ops, ops_paid = pay(now, ops_at, ops_rest, ops_refill, ops_burst, ops_burst_rest, ops_cost, ops_cost_rest)
    local bytes, bytes_paid =
      pay(now, bytes_at, bytes_rest, bytes_refill, bytes_burst, bytes_burst_rest, bytes_cost, bytes_cost_rest)
    is_paid = ops and bytes
    if is_paid then
      ops_at, ops_rest, bytes_at, bytes_rest = ops, ops_paid, bytes, bytes_paid
      if list then counters.spend(list) end
    end
  end
  if list then
    local counters_idle_at
    records, counters_idle_at = counters.close(list, step.expiry)
    if counters_idle_at > now then is_changed, idle_at = true, math.max(idle_at, counters_idle_at) end
  end

  -- It never moves back, as a refund must see the other refunds since its charge.
  local full_at = (ops_at > bytes_at and ops_at or bytes_at) + (ops_rest + bytes_rest > 0 and 1 or 0) + excess
  if full_at > idle_at then idle_at = full_at end
  state = pack(STATE, now, idle_at, epoch, ops_at, ops_rest, ops_refill, ops_burst,
    bytes_at, bytes_rest, bytes_refill, bytes_burst)
  if histories then state = state .. histories end
  if key and (is_paid or is_changed) and (idle_at > now or member) then
    if member or (own and own.exists) then
      -- In this order the set is never empty, which would delete it.
      if call('ZADD', key, '0', 'b' .. state .. refunds) == 1 and member then call('ZREM', key, member) end
      call('PEXPIREAT', key, expiry(idle_at, to_store_time))
    else
      call('SET', key, histories and state .. refunds or state, 'PXAT', expiry(idle_at, to_store_time))
    end
    local last = addresses_key and require('addresses').remember(addresses_key, key, idle_at, now)
    if last then call('PEXPIREAT', addresses_key, expiry(last, to_store_time)) end
  end
  if records then state = records .. state end
  return is_paid and state or pack('<dd', -1, scopes_wait) .. state
end

local keys, answers, seen, at = KEYS, {}, {}, 1
local states, is_sharded = call('MGET', unpack(keys)), ARGV[1] == '1'
for n = 1, #ARGV - 1 do
  local request = ARGV[n + 1]
  local uses, key, state, host_key, addresses_key = request:byte(), nil, nil, nil, nil
  if uses % HOST_KEY >= ACCOUNT_KEY then
    key, state, at = keys[at], states[at], at + 1
    if seen[key] then state = call('MGET', key)[1] end
    seen[key] = true
  end
  if uses % SPARE_KEY >= HOST_KEY then host_key, at = keys[at], at + 1 end
  -- The spare key is never stored, so Cluster runs a script that names it only while the slot stays.
  local has_spare_key = uses % ADDRESSES_KEY >= SPARE_KEY
  if has_spare_key then at = at + 1 end
  if uses >= ADDRESSES_KEY then addresses_key, at = keys[at], at + 1 end
  -- One account's failure is no other's.
  local is_ok, answer = pcall(decide, request, key, state, host_key, addresses_key, is_sharded and not has_spare_key)
  is_ok = is_ok or answer == require('set').NEEDS_SPARE_KEY
  answers[n] = is_ok and answer or { err = type(answer) == 'table' and answer.err or answer }
end
return answers
