"""The Lua that the Redis adapter runs on the server."""

# KEYS: the index of streams, then the streams. ARGV: the entries as MessagePack, then all bodies joined.
# Two arguments, because the client spends far longer on packing many than the server on unpacking these.
# An entry is {stream's place in KEYS, key or false, body length, field, value, ...}.
# Returns {place of the entry, error, ...}. The error is empty if an earlier entry of its key failed.
PUBLISH = """
local failures, stopped, offset = {}, {}, 1
for place, entry in ipairs(cmsgpack.unpack(ARGV[1])) do
    local key, length, failure = entry[2], entry[3], nil
    if key and stopped[key] then
        failure = ''
    else
        local body = string.sub(ARGV[2], offset, offset + length - 1)
        local reply = redis.pcall('XADD', KEYS[entry[1]], '*', 'data', body, unpack(entry, 4))
        if type(reply) == 'table' then failure = reply.err end
    end
    if failure then
        if key then stopped[key] = true end
        failures[#failures + 1] = place
        failures[#failures + 1] = failure
    end
    offset = offset + length
end
redis.pcall('SADD', KEYS[1], unpack(KEYS, 2))
return failures
"""

# KEYS: the stream, then the set of groups that want every stream.
# ARGV: the milliseconds to keep an acknowledged entry, then the same for a stream without groups.
TRIM = """
if redis.call('TYPE', KEYS[1]).ok ~= 'stream' then return 0 end
for _, group in ipairs(redis.call('SMEMBERS', KEYS[2])) do
    redis.pcall('XGROUP', 'CREATE', KEYS[1], group, '0')
end
local groups = redis.call('XINFO', 'GROUPS', KEYS[1])
local oldest = redis.call('TIME')[1] * 1000 - ARGV[#groups > 0 and 1 or 2]
for _, fields in ipairs(groups) do
    local group = {}
    for i = 1, #fields, 2 do group[fields[i]] = fields[i + 1] end
    local needed = redis.call('XPENDING', KEYS[1], group.name)[2] or group['last-delivered-id']
    oldest = math.min(oldest, tonumber(string.match(needed, '%d+')))
end
if oldest <= 0 then return 0 end
return redis.call('XTRIM', KEYS[1], 'MINID', '~', string.format('%.0f', oldest), 'LIMIT', 500000)
"""
