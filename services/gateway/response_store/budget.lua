-- What stored responses take in Redis, and whether there is room for more. records.lua follows this file.
--
--   sizes      hash: the bytes of each key, and their `total`.
--   deadlines  sorted set: when to look at each key again, which is no later than it expires.
--
-- Redis tells no script of an expiry, so keys that have gone are struck off when room is next asked for.
local sizes, deadlines = KEYS[5], KEYS[6]
local time = redis.call('TIME')
local now, life = time[1] * 1000 + math.floor(time[2] / 1000), ARGV[4] * 1000

local DEFAULT_SHARE, DEFAULT_BYTES = 0.5, 2 ^ 30 -- of maxmemory, and without one
-- The scheduler refuses requests from 80% of maxmemory. Whatever the budget is, and whatever else Redis
-- holds, responses stop well short of that, even while the largest is in a connection's buffer.
local CEILING, LARGEST_SHARE = 0.6, 0.1
local KEY_BYTES = 1024 -- its name, its hash table, and its entries here and among its parent's children
local BATCH = 256 -- the scheduler's commits wait while a script runs

local function whole(number)
    return string.format('%d', number)
end

-- The allocator has four sizes between two powers of two.
local function footprint(lengths)
    local bytes = KEY_BYTES
    for _, length in ipairs(lengths) do
        local _, power = math.frexp(length + 32)
        bytes = bytes + math.ceil((length + 32) / 2 ^ (power - 3)) * 2 ^ (power - 3)
    end
    return bytes
end

local function keep_books_until(deadline)
    for _, key in ipairs({ sizes, deadlines }) do
        if redis.call('PEXPIRETIME', key) < deadline then
            redis.call('PEXPIREAT', key, whole(deadline))
        end
    end
end

-- Brings a hash's entry up to date. Repeating it changes nothing.
local function account(key)
    local deadline, before = redis.call('PEXPIRETIME', key), redis.call('HGET', sizes, key) or 0
    if deadline == -2 then
        redis.call('ZREM', deadlines, key)
        if redis.call('EXISTS', deadlines) == 0 then
            redis.call('DEL', sizes)
        elseif redis.call('HDEL', sizes, key) == 1 then
            redis.call('HINCRBY', sizes, 'total', whole(-before))
        end
        return
    end
    local lengths = {}
    for place, field in ipairs(redis.call('HKEYS', key)) do
        lengths[place] = redis.call('HSTRLEN', key, field)
    end
    local bytes = footprint(lengths)
    deadline = deadline == -1 and now + life or deadline
    redis.call('ZADD', deadlines, whole(deadline), key)
    redis.call('HSET', sizes, key, whole(bytes))
    redis.call('HINCRBY', sizes, 'total', whole(bytes - before))
    keep_books_until(deadline)
end

-- Returns whether more may be due.
local function strike_off_expired()
    local due = redis.call('ZRANGE', deadlines, '-inf', '(' .. whole(now), 'BYSCORE', 'LIMIT', 0, BATCH)
    for _, key in ipairs(due) do
        account(key)
    end
    return #due == BATCH
end

-- `budget` is empty for the default. `arrived` is how much of the response is in a buffer already.
local function has_room(bytes, budget, arrived)
    local facts = redis.pcall('INFO', 'memory')
    facts = type(facts) == 'string' and facts or '' -- a managed Redis may not say
    local limit = tonumber(facts:match('\nmaxmemory:(%d+)')) or 0
    if limit > 0 then
        local used = facts:match('\nused_memory:(%d+)') - arrived
        if used + bytes > CEILING * limit or bytes > LARGEST_SHARE * limit then
            return false
        end
    end
    budget = tonumber(budget) or (limit > 0 and DEFAULT_SHARE * limit or DEFAULT_BYTES)
    return (redis.call('HGET', sizes, 'total') or 0) + bytes <= budget
end
