-- The named limits of one request: all are checked, and then all are spent or settled.

-- luacheck: std lua51, read globals redis struct

local bucket, set = require('bucket'), require('set')

---One charge. Its kind adds fields of its own.
---@class Counter
---@field kind Kind
---@field set Set
---@field now integer
---@field scope string the value's digest, or set.UNSCOPED
---@field name string
---@field amount integer negative for a refund
---@field size integer its burst or its limit
---@field period integer
---@field terms Terms for a bucket
---@field is_settled boolean whether this step settles it
---@field mark string its record as of the charge that is settled, or ''
---@field idle_at integer? set once it has been written

---@class Kind
---@field open fun(c: Counter)
---@field can_pay fun(c: Counter): boolean
---@field spend fun(c: Counter)
---@field refund fun(c: Counter)
---@field record fun(c: Counter): string how it stands, for the answer

---@alias Counters { [integer]: Counter, max_scopes: integer, own: Set, host: Set }

local KINDS = { 'call_window', 'amount_window', 'named_bucket', 'shared_bucket' }
local SHARED = 4

local counters = {}

---Reads `count` counters from the request, and returns the position after them too.
---@type fun(step: Step, at: integer, count: integer, own: Set, host_key: string?): Counters, integer
function counters.read(step, at, count, own, host_key)
  local list = { own = own, host = { key = host_key, now = step.now, exists = true } }
  list.max_scopes, at = struct.unpack('<d', step.request, at)
  for index = 1, count do
    local c = { now = step.now, is_settled = step.is_settlement }
    local kind
    c.terms, at = bucket.read_terms(step.request, at)
    kind, c.amount, c.size, c.period, c.scope, c.name, c.mark, at = struct.unpack('<Bdddc16sBc0', step.request, at)
    c.kind, c.set = require(KINDS[kind]), kind == SHARED and list.host or own
    list[index] = c
  end
  return list, at
end

---@type fun(list: Counters)
function counters.open(list)
  for _, c in ipairs(list) do c.kind.open(c) end
end

---Whether all can pay, and the wait for room among the account's scope values, or 0.
---@type fun(list: Counters): boolean, integer
function counters.check(list)
  local can_pay, scopes = true, {}
  for _, c in ipairs(list) do
    can_pay = can_pay and c.kind.can_pay(c)
    if c.set == list.own then scopes[c.scope] = true end
  end
  local wait = set.wait_for_room(list.own, scopes, list.max_scopes)
  return can_pay and wait == 0, wait
end

---@type fun(list: Counters)
function counters.spend(list)
  for _, c in ipairs(list) do
    if c.amount > 0 then c.kind.spend(c) end
  end
end

---Settles a charge that was made in the account's `epoch`. A reset since then has undone its own part.
---@type fun(list: Counters, epoch: integer)
function counters.settle(list, epoch)
  local reset_epoch = set.reset_epoch(list.own)
  for _, c in ipairs(list) do
    if c.amount < 0 and (c.set ~= list.own or epoch >= reset_epoch) then c.kind.refund(c) end
  end
  counters.spend(list)
end

---Returns their records, and until when the account's key must be kept for what was written.
---@type fun(list: Counters, expiry: fun(moment: integer): string): string, integer
function counters.close(list, expiry)
  local records, idle_at, is_host_written = '', 0, false
  for _, c in ipairs(list) do
    local record = c.kind.record(c)
    records = records .. string.char(#record) .. record
    if c.set == list.own then
      idle_at = math.max(idle_at, c.idle_at or 0)
    elseif c.idle_at then
      is_host_written = true
    end
  end
  if is_host_written then redis.call('PEXPIREAT', list.host.key, expiry(set.idle_at(list.host))) end
  return records, idle_at
end

return counters
