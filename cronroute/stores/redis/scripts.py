"""The Lua that runs in Redis. Each script takes one JSON argument and gives one JSON reply.

`rows` is a hash of every row. `index` is a sorted set of their keys, all with score 0, so in byte
order. `expiry` scores the keys that expire by when they do, in milliseconds of Redis's clock.
"""

_SHARED = """
local rows, index, expiry = KEYS[1], KEYS[2], KEYS[3]
local items, null = cjson.decode(ARGV[1]), cjson.null
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local expired = redis.call('ZRANGEBYSCORE', expiry, '-inf', now)
local gone = {}
for i = 1, #expired do gone[expired[i]] = true end

-- Lua can pass only so many arguments at once. The number is even, to keep pairs together.
local CHUNK = 4000

local function bulk(command, key, words)
  for first = 1, #words, CHUNK do
    redis.call(command, key, unpack(words, first, math.min(first + CHUNK - 1, #words)))
  end
end

local function fetch(keys)
  local values = {}
  for first = 1, #keys, CHUNK do
    local last = math.min(first + CHUNK - 1, #keys)
    local found = redis.call('HMGET', rows, unpack(keys, first, last))
    for i = first, last do values[i] = not gone[keys[i]] and found[i - first + 1] or null end
  end
  return values
end
"""

READ = _SHARED + "return cjson.encode(fetch(items))"

SCAN = (
    _SHARED
    + """
local results = {}
for number, scan in ipairs(items) do
  local low, high, limit = '[' .. scan[1], '(' .. scan[2], math.min(scan[3], 1e9)
  local keys
  if scan[4] then
    keys = redis.call('ZREVRANGEBYLEX', index, high, low, 'LIMIT', 0, limit + #expired)
  else
    keys = redis.call('ZRANGEBYLEX', index, low, high, 'LIMIT', 0, limit + #expired)
  end
  local found, n = {}, 0
  for i, value in ipairs(fetch(keys)) do
    if value ~= null and n < 2 * limit then
      found[n + 1], found[n + 2], n = keys[i], value, n + 2
    end
  end
  results[number] = found
end
return cjson.encode(results)
"""
)

WRITE = (
    _SHARED
    + """
local made, keys, wanted, owners, n = {}, {}, {}, {}, 0
for number = 1, #items do
  made[number] = true
  for key, value in pairs(items[number][1]) do
    n = n + 1
    keys[n], wanted[n], owners[n] = key, value, number
  end
end
local values = fetch(keys)
for i = 1, n do
  if values[i] ~= wanted[i] then made[owners[i]] = false end
end

local deleted, written, fields, indexed, timed = expired, {}, {}, {}, {}
local d, w, x = #deleted, 0, 0
for number = 1, #items do
  if made[number] then
    local expect, put, ttl = unpack(items[number])
    for key, value in pairs(put) do
      if value == null then
        d = d + 1
        deleted[d] = key
      else
        w = w + 1
        written[w], fields[2 * w - 1], fields[2 * w] = key, key, value
        if (expect[key] or null) == null then  -- else the row is known to be in the index
          indexed[x + 1], indexed[x + 2], x = '0', key, x + 2
        end
        if ttl[key] then
          timed[#timed + 1] = now + ttl[key] * 1000
          timed[#timed + 1] = key
        end
      end
    end
  end
end

bulk('HDEL', rows, deleted)
bulk('ZREM', index, deleted)
bulk('ZREM', expiry, deleted)
bulk('HSET', rows, fields)
bulk('ZADD', index, indexed)
bulk('ZREM', expiry, written)
bulk('ZADD', expiry, timed)
return cjson.encode(made)
"""
)
