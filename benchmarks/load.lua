-- Sends one workload as many users, checks every answer, and prints the totals as JSON.
-- Arguments: method, content type, body file, status, keys (none|fresh|stored), users, stored keys.

local heads, tail, keys, users, stored_keys, expected_status, run_id
local sent = 0
expected, succeeded, replayed, counted, surprise = 0, 0, 0, 0, ""

local function read(path, length)
  local file = assert(io.open(path, "rb"))
  local content = file:read(length or "*a")
  file:close()
  return content
end

function init(args)
  local method, content_type, body = args[1], args[2], read(args[3])
  expected_status, keys = tonumber(args[4]), args[5]
  users, stored_keys = tonumber(args[6]), tonumber(args[7])
  run_id = read("/dev/urandom", 12):gsub(".", function(c) return ("%02x"):format(c:byte()) end)

  heads = {}
  for user = 0, users - 1 do
    heads[user] = ("%s %s HTTP/1.1\r\nHost: %s:%s\r\nAccept: application/json\r\n"
      .. "Authorization: Bearer token-%d\r\n"):format(method, wrk.path, wrk.host, wrk.port, user)
  end
  tail = "\r\n"
  if #body > 0 then
    tail = ("Content-Type: %s\r\nContent-Length: %d\r\n\r\n"):format(content_type, #body) .. body
  end
end

function request()
  sent = sent + 1
  local number, key_header = sent, ""
  if keys == "fresh" then
    key_header = ("Idempotency-Key: %s-%011d\r\n"):format(run_id, number)
  elseif keys == "stored" then
    number = sent % stored_keys
    key_header = ("Idempotency-Key: stored-%d\r\n"):format(number)
  end
  return heads[number % users] .. key_header .. tail
end

function response(status, headers, body)
  if status == expected_status then
    expected = expected + 1
  elseif surprise == "" then
    surprise = status .. " " .. body:sub(1, 300):gsub('[^ -~]', " "):gsub('["\\]', "'")
  end
  if status < 300 then succeeded = succeeded + 1 end
  if headers["idempotent-replayed"] == "true" then replayed = replayed + 1 end
  if headers["x-ratelimit-limit"] then counted = counted + 1 end
end

local only_thread

function setup(thread)
  assert(not only_thread, "the totals are read from a single thread")
  only_thread = thread
end

function done(summary, latency)
  local errors = summary.errors
  print(('{"responses": %d, "seconds": %f, "socket_errors": %d, "p50_ms": %f, "p99_ms": %f, '
    .. '"expected": %d, "succeeded": %d, "replayed": %d, "counted": %d, "surprise": "%s"}'):format(
    summary.requests, summary.duration / 1e6,
    errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    only_thread:get("expected"), only_thread:get("succeeded"), only_thread:get("replayed"),
    only_thread:get("counted"), only_thread:get("surprise")))
end
