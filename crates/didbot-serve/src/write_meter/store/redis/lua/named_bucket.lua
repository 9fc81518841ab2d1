-- A named bucket. Its payload is its level, its history and its epoch. Its latest refunds are in a
-- member of their own, after their epoch, so that a charge need not copy them.

-- luacheck: std lua51, read globals struct

local amount, bucket, set = require('amount'), require('bucket'), require('set')

---@type Kind
local named = {}

local EPOCH_AT = 65

function named.record(c)
  return bucket.level_text(c.bucket) .. bucket.history_text(c.bucket) .. struct.pack('<d', c.epoch)
end

---@type fun(c: Counter)
local function save(c)
  local b = c.bucket
  local full_at = c.now + amount.rounded_up(amount.plus(b.refill, b.deficit, b.excess))
  -- It never moves back, as a refund must see the other refunds since its charge.
  c.idle_at = math.max(c.stored.idle_at, full_at)
  set.save(c.stored, named.record(c), c.idle_at)
end

---@type fun(c: Counter)
local function start_epoch(c)
  c.epoch, c.bucket.refunded = math.max(c.epoch + 1, c.now), amount.ZERO
end

function named.open(c)
  c.stored = set.load(c.set, c.scope, c.name, '\1')
  local payload = c.stored.payload
  if not payload then
    c.bucket, c.epoch = bucket.full(c.terms, c.now), c.now
    return
  end
  c.bucket, c.epoch = bucket.read(payload, 1, 33, c.now), struct.unpack('<d', payload, EPOCH_AT)
  local terms = c.is_settled and bucket.settlement_terms(c.bucket, c.terms) or c.terms
  if terms ~= c.terms then c.terms, c.amount = terms, math.max(c.amount, 0) end
  if bucket.change_figures(c.bucket, c.terms) then
    start_epoch(c)
    save(c)
    c.stored = set.load(c.set, c.scope, c.name, '\1')
  end
end

function named.can_pay(c)
  return bucket.can_pay(c.bucket, c.terms)
end

function named.spend(c)
  bucket.spend(c.bucket, c.terms.cost, c.max_debt or bucket.YEAR)
  save(c)
end

function named.refund(c)
  if not c.stored.payload or struct.unpack('<d', c.mark, EPOCH_AT) ~= c.epoch then return end
  local log, epoch = set.load(c.set, c.scope, c.name, '\4'), struct.pack('<d', c.epoch)
  local refunds = log.payload and log.payload:sub(1, 8) == epoch and log.payload:sub(9) or ''
  refunds = bucket.refund(c.bucket, c.terms.cost, bucket.read(c.mark, 1, 33, c.now), refunds)
  set.save(log, epoch .. refunds, c.stored.idle_at)
  if c.bucket.refunded[1] > amount.CENTURY then start_epoch(c) end
  save(c)
end

return named
