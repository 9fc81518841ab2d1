-- Exact arithmetic on the amounts of a bucket.
--
-- An amount is two numbers: the whole microseconds that refill it, and a remainder that is less
-- than one microsecond refills. The meter does the division, so a charge only adds and compares,
-- and every number stays below 2^53, where doubles are exact.

-- luacheck: std lua51

---@alias Amount [integer, integer]

local amount = {
  ZERO = { 0, 0 },
  -- Startup refuses a bucket that takes longer to fill.
  CENTURY = 3155760000000000,
}

---@type fun(refill: integer, a: Amount, b: Amount): Amount
function amount.plus(refill, a, b)
  local rest = a[2] + b[2]
  if rest >= refill then return { a[1] + b[1] + 1, rest - refill } end
  return { a[1] + b[1], rest }
end

---Never below 0.
---@type fun(refill: integer, a: Amount, b: Amount): Amount
function amount.minus(refill, a, b)
  local time, rest = a[1] - b[1], a[2] - b[2]
  if rest < 0 then time, rest = time - 1, rest + refill end
  return time < 0 and amount.ZERO or { time, rest }
end

---@type fun(a: Amount, b: Amount): boolean
function amount.is_less(a, b)
  return a[1] < b[1] or (a[1] == b[1] and a[2] < b[2])
end

---@type fun(a: Amount, b: Amount): Amount
function amount.least(a, b)
  return amount.is_less(a, b) and a or b
end

---@type fun(a: Amount): integer
function amount.rounded_up(a)
  return a[2] > 0 and a[1] + 1 or a[1]
end

---The quotient and the remainder.
---@type fun(number: integer, by: integer): Amount
function amount.divide(number, by)
  local rest = math.fmod(number, by)
  return { (number - rest) / by, rest }
end

---The same amount at another rate: `a[1] * from + a[2]`, divided by `to`.
---@type fun(from: integer, to: integer, a: Amount): Amount
function amount.convert(from, to, a)
  local time, scaled = a[1], a[1] * from + a[2]
  if scaled < 2 ^ 53 then return amount.divide(scaled, to) end
  -- The product is not exact, so double and add.
  local term, sum = amount.divide(from, to), amount.divide(a[2], to)
  while time > 0 do
    if time % 2 == 1 then sum = amount.plus(to, sum, term) end
    term, time = amount.plus(to, term, term), math.floor(time / 2)
  end
  return sum
end

return amount
