-- Every operation on stored responses, each of them atomic. budget.lua comes before this file.
--
--   response:ID  hash: `owner`, and `response` as it was answered. Deleting or expiry removes this key.
--   turn:ID      hash: what it added to its conversation, in `messages` and `outputs` (see turns.py), and
--                its `parent`'s id.
--   children:ID  sorted set: the turns that continue it, by when they expire.
--
-- A turn lasts exactly as long as its response or any of its children, so a response that can be read can
-- be continued, and text that nothing needs goes at once.
local old_response, response, turn, children = unpack(KEYS)
local operation, id, owner = ARGV[1], ARGV[2], ARGV[3]
-- Renewals are rounded up, so that a quick conversation does not write all its deadlines in every turn.
local grain = math.min(math.ceil(life / 60), 60000)
local renewal = math.ceil((now + life) / grain) * grain
local UNCONVERTED, AGAIN, FULL, TOO_LARGE = 'unconverted', 'again', 'full', 'too large'

-- From `link` towards the root: keep each response until `least` or later, and each turn while it is needed.
local function settle(link, least)
    keep_books_until(least)
    while link do
        redis.call('PEXPIREAT', response .. link, whole(least), 'GT')
        redis.call('ZREMRANGEBYSCORE', children .. link, '-inf', whole(now))
        local last_child = redis.call('ZRANGE', children .. link, -1, -1, 'WITHSCORES')[2]
        local deadline = math.max(redis.call('PEXPIRETIME', response .. link), tonumber(last_child) or 0)
        if redis.call('PEXPIRETIME', children .. link) ~= deadline then
            redis.call('PEXPIREAT', children .. link, whole(deadline))
        end
        local before = redis.call('PEXPIRETIME', turn .. link)
        if before == deadline and deadline >= least then
            return
        end
        local parent = redis.call('HGET', turn .. link, 'parent')
        redis.call('PEXPIREAT', turn .. link, whole(deadline)) -- one in the past deletes it
        if before == -1 or deadline < before then
            account(turn .. link)
        end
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
    account(response .. id)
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

-- As `account` will find it: an owner and a parent's id have at most 64 bytes.
local function cost(answer_bytes, messages_bytes, outputs_bytes)
    return footprint({ answer_bytes, 64 }) + footprint({ messages_bytes, outputs_bytes, 64 })
end

local operations = {}

-- Asked first, so that a response for which there is no room is not even sent.
function operations.make_room(budget, ...)
    local more = strike_off_expired()
    return has_room(cost(...), budget, 0) or (more and AGAIN or FULL)
end

-- Returns false, and stores nothing, if the parent has gone since its history was read.
function operations.save(budget, answer, messages, outputs, parent)
    if redis.call('EXISTS', response .. id) == 1 then
        return true -- the reply to an earlier try was lost
    elseif parent and redis.call('EXISTS', turn .. parent) == 0 then
        return false
    elseif not has_room(cost(#answer, #messages, #outputs), budget, #answer + #messages + #outputs) then
        return FULL
    end
    redis.call('HSET', response .. id, 'owner', owner, 'response', answer)
    redis.call('PEXPIREAT', response .. id, whole(now + life))
    redis.call('HSET', turn .. id, 'outputs', outputs)
    add_turn(messages, parent)
    settle(parent, renewal)
    return true
end

-- The operations that read return TOO_LARGE in place of over `most` bytes. Each turn counts `toll` more.
function operations.read(most)
    local key = (is_visible() and response or old_response) .. id
    return redis.call('HSTRLEN', key, 'response') > tonumber(most) and TOO_LARGE
        or redis.call('HGET', key, 'response')
end

function operations.turn(most, toll, ...)
    if not is_visible() then
        return false
    end
    local bytes = tonumber(toll)
    for _, field in ipairs({ ... }) do
        bytes = bytes + redis.call('HSTRLEN', turn .. id, field)
    end
    if bytes > tonumber(most) then
        return TOO_LARGE
    end
    settle(id, renewal)
    return redis.call('HMGET', turn .. id, ...)
end

-- Returns each turn's messages and outputs, newest first, or one false if a turn is missing.
function operations.history(most, toll, renew)
    if not is_visible() then
        return is_old(id) and UNCONVERTED
    end
    local keys, bytes, link = {}, 0, id
    while link do
        local key = turn .. link
        local length = redis.call('HSTRLEN', key, 'messages')
        if length == 0 then
            return is_old(link) and UNCONVERTED or { false }
        end
        bytes = bytes + toll + length + redis.call('HSTRLEN', key, 'outputs')
        if bytes > tonumber(most) then
            return TOO_LARGE
        end
        keys[#keys + 1], link = key, redis.call('HGET', key, 'parent')
    end
    local turns = {}
    for place, key in ipairs(keys) do
        turns[place] = redis.call('HMGET', key, 'messages', 'outputs')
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
    account(response .. id)
    settle(id, 0)
    return true
end

function operations.count_old()
    account(old_response .. id)
end

-- Format v1 is one hash: `response`, `messages`, and a `lineage` of all the conversation's ids.
-- What is stored stays, so this asks for no room.
function operations.convert()
    if not is_old(id) then
        return
    end
    local messages, listed = unpack(redis.call('HMGET', old_response .. id, 'messages', 'lineage'))
    local lineage = cjson.decode(listed)
    redis.call('RENAME', old_response .. id, response .. id)
    account(old_response .. id)
    redis.call('HDEL', response .. id, 'messages', 'lineage')
    redis.call('PEXPIREAT', response .. id, whole(now + life), 'NX')
    add_turn(messages, lineage[#lineage - 1])
end

return operations[operation](unpack(ARGV, 5))
