-- Every operation on stored responses, each of them atomic.
--
--   response:ID  hash: `owner`, and `response` as it was answered. Deleting or expiry removes this key.
--   turn:ID      hash: in `messages` what it added to its conversation (see turns.py), and its `parent`'s id.
--   children:ID  sorted set: the turns that continue it, by when they expire.
--
-- A turn lasts exactly as long as its response or any of its children, so a response that can be read can
-- be continued, and text that nothing needs goes at once.
local old_response, response, turn, children = unpack(KEYS)
local operation, id, owner = ARGV[1], ARGV[2], ARGV[3]
local time = redis.call('TIME')
local now, life = time[1] * 1000 + math.floor(time[2] / 1000), ARGV[4] * 1000
-- Renewals are rounded up, so that a quick conversation does not write all its deadlines in every turn.
local grain = math.min(math.ceil(life / 60), 60000)
local renewal = math.ceil((now + life) / grain) * grain
local UNCONVERTED = 'unconverted'

local function whole(number)
    return string.format('%d', number)
end

-- From `link` towards the root: keep each response until `least` or later, and each turn while it is needed.
local function settle(link, least)
    while link do
        redis.call('PEXPIREAT', response .. link, whole(least), 'GT')
        redis.call('ZREMRANGEBYSCORE', children .. link, '-inf', whole(now))
        local last_child = redis.call('ZRANGE', children .. link, -1, -1, 'WITHSCORES')[2]
        local deadline = math.max(redis.call('PEXPIRETIME', response .. link), tonumber(last_child) or 0)
        if redis.call('PEXPIRETIME', children .. link) ~= deadline then
            redis.call('PEXPIREAT', children .. link, whole(deadline))
        end
        if redis.call('PEXPIRETIME', turn .. link) == deadline and deadline >= least then
            return
        end
        local parent = redis.call('HGET', turn .. link, 'parent')
        redis.call('PEXPIREAT', turn .. link, whole(deadline)) -- one in the past deletes it
        if parent then
            redis.call('ZADD', children .. parent, whole(deadline), link)
        end
        link = parent
    end
end

local function add_turn(messages, parent)
    redis.call('HSET', turn .. id, 'messages', messages)
    if parent then
        redis.call('HSET', turn .. id, 'parent', parent)
    end
    settle(id, 0)
end

local function is_old(link)
    return redis.call('EXISTS', old_response .. link) == 1
end

-- What was stored with no key has no owner, and stays open to all.
local function is_visible()
    local holder = redis.call('HGET', response .. id, 'owner') or ''
    return redis.call('EXISTS', response .. id) == 1 and (holder == '' or holder == owner)
end

local operations = {}

-- Returns false, and stores nothing, if the parent has gone since its history was read.
function operations.save(answer, messages, parent)
    if parent and redis.call('EXISTS', turn .. parent) == 0 then
        return false
    end
    redis.call('HSET', response .. id, 'owner', owner, 'response', answer)
    redis.call('PEXPIREAT', response .. id, whole(now + life))
    add_turn(messages, parent)
    settle(parent, renewal)
    return true
end

function operations.read()
    return redis.call('HGET', (is_visible() and response or old_response) .. id, 'response')
end

function operations.turn()
    if not is_visible() then
        return false
    end
    settle(id, renewal)
    return redis.call('HGET', turn .. id, 'messages')
end

-- Returns each turn's messages, newest first. They end in a false if a turn is missing.
function operations.history(renew)
    if not is_visible() then
        return is_old(id) and UNCONVERTED
    end
    local turns, link = {}, id
    while link do
        local messages, parent = unpack(redis.call('HMGET', turn .. link, 'messages', 'parent'))
        if not messages and is_old(link) then
            return UNCONVERTED
        end
        turns[#turns + 1], link = messages, parent
    end
    if renew then
        settle(id, renewal)
    end
    return turns
end

function operations.delete()
    if not is_visible() then
        return is_old(id) and UNCONVERTED
    end
    redis.call('DEL', response .. id)
    settle(id, 0)
    return true
end

-- Format v1 is one hash: `response`, `messages`, and a `lineage` of all the conversation's ids.
function operations.convert()
    if not is_old(id) then
        return
    end
    local messages, listed = unpack(redis.call('HMGET', old_response .. id, 'messages', 'lineage'))
    local lineage = cjson.decode(listed)
    redis.call('RENAME', old_response .. id, response .. id)
    redis.call('HDEL', response .. id, 'messages', 'lineage')
    redis.call('PEXPIREAT', response .. id, whole(now + life), 'NX')
    add_turn(messages, lineage[#lineage - 1])
end

return operations[operation](unpack(ARGV, 5))
