"""Long-running operations: durable, taken over when a worker dies, and committed once.

An operation is a row in the table `operations`. A worker claims the row and calls the operation's
function, which is one *run*. A run lasts until the operation ends, pauses or loses its worker, so
an operation can have many runs, and each calls the function from the top. The *journal* stores
what each step has done, so that a later run reads a finished step's result and does not repeat it.

Each run has a token, which its claim stores in the row. Every write of the run checks that token,
and this check is the *fence*: a run that has been taken over can commit nothing.

To follow one operation, read these modules in order:

    starting    inserts the row, in the app's transaction
    runner      finds rows that are due, and claims them
    job         one run: calls the function, and records how the run ended
    context     what the function calls: `step`, `sleep`, `wait_for`, `call` and `map`
    steps       the step engine, with `journal`, `replay` and `retries` beneath it
    pauses      the calls that end a run until a time, an event or the end of a child
    rescue      queues an operation again when its worker has died

Most of the SQL is in `table` and `queue`. `api`, `reader`, `operators` and `views` serve those who
look at an operation or act on it from outside.
"""
