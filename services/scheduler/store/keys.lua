-- The start of both other scripts: a damaged key must not stop a scheduler for good.

-- Like redis.call, but a key of a foreign type is deleted first.
local function call(name, key, ...)
    local answer = redis.pcall(name, key, ...)
    if type(answer) ~= 'table' or not answer.err then
        return answer
    end
    if string.find(answer.err, 'WRONGTYPE', 1, true) then
        redis.call('DEL', key)
    end
    return redis.call(name, key, ...)
end

-- A fence or a commit's number; 0 if it is none that Lua could count on from.
local function counter(text)
    local number = tonumber(text) or 0
    return number >= 0 and number < 2 ^ 52 and math.floor(number) or 0
end

