"""Loads batches in worker processes or threads. It knows nothing about images.

    training process             workers, which a supervisor starts and stops
    ----------------             --------------------------------------------------------------
    Pipeline  ---Request---->    feeder: schedules the    ---Run------>   decoders: turn a read
              ---Release---->    work, and its readers    <--RunDone---   slot into a row of a
              <--BatchReady--    fill the read ring                       batch slot

Shutdown has one mechanism: a worker that sees end-of-file on its socket exits, and the supervisor
kills any worker that is still there five seconds later.
"""
