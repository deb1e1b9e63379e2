-- For wrk with one thread: puts the input's first COUNT pieces as the files 1 to COUNT, then prints a line of JSON.
-- Usage: wrk ... DIRECTORY_URL -- INPUT FILE_BYTES COUNT

local ffi = require("ffi")
ffi.cdef("int getpid(void); int kill(int pid, int signal);")
local SIGINT = 2

local input, file_bytes, count
-- wrk asks for one request to check it, and never sends that one.
local number = -1
local answered = 0

function init(arguments)
    input = assert(io.open(arguments[1], "rb"))
    file_bytes, count = tonumber(arguments[2]), tonumber(arguments[3])
end

function request()
    number = number + 1
    if number > count then
        return ""
    end
    local body = number > 0 and input:read(file_bytes) or ""
    return wrk.format("PUT", wrk.path .. "/" .. number .. "?fsync=true", {}, body)
end

function response()
    answered = answered + 1
    if answered == count then
        -- wrk has no limit on requests, and only a signal ends it before its duration.
        wrk.thread:stop()
        ffi.C.kill(ffi.C.getpid(), SIGINT)
    end
end

function done(summary)
    local failures = 0
    for _, each in pairs(summary.errors) do
        failures = failures + each
    end
    local line = '{"answered": %d, "failures": %d, "seconds": %f}'
    print(line:format(summary.requests, failures, summary.duration / 1e6))
end
