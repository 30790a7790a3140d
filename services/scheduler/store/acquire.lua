-- Take the lease if it is free. Returns the new fence, or 0.
-- ARGV: the highest fence seen elsewhere, lease in ms, life in ms.
local meta, lease = unpack(KEYS)
local lease_ms = redis.call('PTTL', lease)
if lease_ms >= 0 and lease_ms <= tonumber(ARGV[3]) then -- no scheduler writes one that lasts longer
    return 0
end
-- The clock keeps fences rising when Redis has lost its data and no worker is in reach.
local time = redis.call('TIME')
local stored = counter(call('HGET', meta, 'fence'))
local fence = math.max(stored, tonumber(ARGV[1]), time[1] * 1000 + math.floor(time[2] / 1000)) + 1
local text = string.format('%d', fence)
redis.call('DEL', lease) -- a first write that Redis allows past maxmemory
redis.call('SET', lease, text, 'PX', ARGV[2])
redis.call('HSET', meta, 'fence', text, 'commit', 0)
redis.call('PEXPIRE', meta, ARGV[3])
return fence
