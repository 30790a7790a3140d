-- One tenant's quota, in the hash KEYS[1]. `requests` and `tokens` are what it has used and time has not yet
-- forgiven, as of `at`. Each gateway keeps its own open requests and unread prompt tokens in "gateway:<id>",
-- and states them anew each time, so a lost message or a dead gateway leaves nothing behind.
local key, own = KEYS[1], 'gateway:' .. ARGV[1]
local function number(index) return tonumber(ARGV[index]) end
local life, requests_per_minute, tokens_per_minute, most_open = number(2), number(3), number(4), number(5)
local open, unread, spent = number(6), number(7), number(8)
local asked = number(9) -- the prompt tokens of a request that wants in, if there is one

local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local stored, others_open, others_unread = {}, 0, 0
local fields = redis.call('HGETALL', key)
for index = 1, #fields, 2 do
  local name, value = fields[index], fields[index + 1]
  local its_open, its_unread, expiry = string.match(value, '^(%d+) (%d+) (%d+)$')
  if not expiry then
    stored[name] = tonumber(value)
  elseif tonumber(expiry) < now then
    redis.call('HDEL', key, name)
  elseif name ~= own then
    others_open, others_unread = others_open + its_open, others_unread + its_unread
  end
end

local minutes = math.max(now - (stored.at or now), 0) / 60
local function remainder(name, per_minute, added)
  return per_minute > 0 and math.max((stored[name] or 0) - minutes * per_minute, 0) + added or 0
end
local requests, tokens = remainder('requests', requests_per_minute, 0), remainder('tokens', tokens_per_minute, spent)

local obstacle = ''
if not asked then
elseif requests_per_minute > 0 and requests + 1 > requests_per_minute then
  obstacle = 'requests_per_minute'
elseif tokens_per_minute > 0 and tokens + 1 > tokens_per_minute then
  obstacle = 'tokens_per_minute'
elseif most_open > 0 and open + others_open >= most_open then
  obstacle = 'max_concurrent_requests'
elseif tokens_per_minute > 0 and tokens + unread + others_unread + 1 > tokens_per_minute then
  obstacle = 'unread'
else
  requests, open, unread = requests + math.min(requests_per_minute, 1), open + 1, unread + asked
end

local holding = string.format('%.0f %.0f %.0f', open, unread, math.ceil(now + life))
redis.call('HSET', key, 'at', string.format('%.6f', now), 'requests', requests, 'tokens', tokens, own, holding)
local debt = math.max(tokens / math.max(tokens_per_minute, 1), requests / math.max(requests_per_minute, 1))
redis.call('EXPIRE', key, string.format('%.0f', math.ceil(60 * debt + life)))
return {obstacle, tostring(requests), tostring(tokens)}
