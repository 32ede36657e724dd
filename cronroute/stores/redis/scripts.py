"""The Lua that runs in Redis.

`rows` is a hash of every row. `index` is a sorted set of their keys, all with score 0, so in byte
order. `expiry` scores the keys that expire by when they do, in milliseconds of Redis's clock.

A script takes its items as JSON. Its reply is the JSON pair of its results and the name of a key
that Redis turned out to have lost, or false. Redis can evict any one of the three by itself.
"""

from cronroute.stores.protocol import SESSION_PREFIX

_SHARED = (
    f"local SESSION = '{SESSION_PREFIX}'"
    + """
local rows, index, expiry = KEYS[1], KEYS[2], KEYS[3]
local items, null = cjson.decode(ARGV[1]), cjson.null
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local any_expired = redis.call('ZCOUNT', expiry, '-inf', now) > 0
local lost, deleted = false, {}

-- Lua can pass only so many arguments at once. The number is even, to keep pairs together.
local CHUNK = 4000

local function bulk(command, key, words)
  for first = 1, #words, CHUNK do
    redis.call(command, key, unpack(words, first, math.min(first + CHUNK - 1, #words)))
  end
end

local function add_pair(words, first, second)
  local n = #words
  words[n + 1], words[n + 2] = first, second
end

-- The two counts differ only if Redis has lost one of the two keys.
local row_count, index_count = redis.call('HLEN', rows), redis.call('ZCARD', index)
if row_count ~= index_count then
  lost = row_count < index_count and rows or index
  local members = {}
  for _, key in ipairs(redis.call('HKEYS', rows)) do add_pair(members, '0', key) end
  redis.call('UNLINK', index)
  bulk('ZADD', index, members)
end

local function has_expired(key)
  local is_session = string.sub(key, 1, #SESSION) == SESSION
  if not (any_expired or is_session) then return false end
  local expires = redis.call('ZSCORE', expiry, key)
  if expires then return tonumber(expires) <= now end
  -- A session always has an expiry time. Without one it would keep its leases for ever.
  if is_session then lost = expiry end
  return is_session
end

-- Each key's value, or null. It notes the expired ones, for a write to delete.
local function fetch(keys)
  local values = {}
  for first = 1, #keys, CHUNK do
    local last = math.min(first + CHUNK - 1, #keys)
    local found = redis.call('HMGET', rows, unpack(keys, first, last))
    for i = first, last do
      local value = found[i - first + 1]
      if value and has_expired(keys[i]) then
        value, deleted[#deleted + 1] = false, keys[i]
      end
      values[i] = value or null
    end
  end
  return values
end

local function reply(results) return cjson.encode({results, lost}) end
"""
)

READ = _SHARED + "return reply(fetch(items))"

SCAN = (
    _SHARED
    + """
local results = {}
for number, scan in ipairs(items) do
  local low, high, limit, descending = '[' .. scan[1], '(' .. scan[2], scan[3], scan[4]
  local found, n, page = {}, 0, math.min(limit, 1e9)
  while n < 2 * limit do  -- a second time only if some of the rows have expired
    local keys
    if descending then
      keys = redis.call('ZREVRANGEBYLEX', index, high, low, 'LIMIT', 0, page)
    else
      keys = redis.call('ZRANGEBYLEX', index, low, high, 'LIMIT', 0, page)
    end
    for i, value in ipairs(fetch(keys)) do
      if value ~= null and n < 2 * limit then
        found[n + 1], found[n + 2], n = keys[i], value, n + 2
      end
    end
    if #keys < page then break end
    if descending then high = '(' .. keys[#keys] else low = '(' .. keys[#keys] end
    page = 2 * page
  end
  results[number] = found
end
return reply(results)
"""
)

# Its second argument is the most expired rows to purge. Each kind of command is sent once for the
# whole call, since a command costs far more than its arguments.
WRITE = (
    _SHARED
    + """
if any_expired then
  deleted = redis.call('ZRANGEBYSCORE', expiry, '-inf', now, 'LIMIT', 0, ARGV[2])
end

local made, keys, wanted, owners, n = {}, {}, {}, {}, 0
for number, change in ipairs(items) do
  made[number] = true
  for key, value in pairs(change[1]) do
    n = n + 1
    keys[n], wanted[n], owners[n] = key, value, number
  end
end
for i, value in ipairs(fetch(keys)) do
  if value ~= wanted[i] then made[owners[i]] = false end
end

local written, fields, indexed, timed = {}, {}, {}, {}
for number, change in ipairs(items) do
  if made[number] then
    local expect, put, ttl = unpack(change)
    for key, value in pairs(put) do
      if value == null then
        deleted[#deleted + 1] = key
      else
        written[#written + 1] = key
        add_pair(fields, key, value)
        -- A row that was expected to have a value is known to be in the index.
        if (expect[key] or null) == null then add_pair(indexed, '0', key) end
        if ttl[key] then add_pair(timed, now + ttl[key] * 1000, key) end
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
return reply(made)
"""
)
