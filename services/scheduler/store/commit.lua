-- One commit: all of it, or none if another scheduler leads or Redis has lost an earlier one.
-- ARGV: fence, commit number, 1 to replace all requests, lease in ms, life in ms, 1 to renew all keys,
-- and the commands as MessagePack.
local meta, lease, queue, running, request, blocks = unpack(KEYS)
local fence, number, whole, lease_ms, life_ms, renew = unpack(ARGV)

local stored = call('HMGET', meta, 'fence', 'commit')
local stored_fence, stored_number = counter(stored[1]), counter(stored[2])
if stored_fence > tonumber(fence) then
    return 'deposed'
end
local ours = stored_fence == tonumber(fence)
if whole == '1' then
    if ours and stored_number >= tonumber(number) then
        return 'stale' -- it had timed out, and a later one has overtaken it
    end
elseif not ours or stored_number + 1 ~= tonumber(number) then
    return 'stale'
end

-- Past maxmemory Redis still lets a script go on once it has written, so admitted requests can finish.
redis.call('DEL', lease)
redis.call('SET', lease, fence, 'PX', lease_ms)
redis.call('HSET', meta, 'fence', fence, 'commit', number)
if whole == '1' then
    for _, id in ipairs(call('ZRANGE', queue, 0, -1)) do
        redis.call('DEL', request .. id, blocks .. id)
    end
    redis.call('DEL', queue, running)
end
for _, command in ipairs(cmsgpack.unpack(ARGV[7])) do
    call(unpack(command))
end
for _, key in ipairs({ meta, queue, running }) do
    redis.call('PEXPIRE', key, life_ms)
end
if renew == '1' then
    for _, id in ipairs(call('ZRANGE', queue, 0, -1)) do
        redis.call('PEXPIRE', request .. id, life_ms)
        redis.call('PEXPIRE', blocks .. id, life_ms)
    end
end
return 'ok'
