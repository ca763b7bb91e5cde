"""Moves samples from storage to the training process. It knows nothing about images.

    training process       supervisor: forks the two below, and reaps them
    ----------------       ---------------------------------------------------------------
    batcher  --Request-->  feeder: scheduler, and reader  --Run-->   decoders: read slot
             --Release-->  threads that fill the read     <--Done--  to a row of the batch
             <--Filled---  ring                                      ring

Shutting down is one mechanism: a process that sees end-of-file exits, and the supervisor kills
whatever is still there after a moment.

`processes` starts all this as above. `threads` runs the same feeder and decoders, over the same
channels and rings, under a supervisor that cuts a leash where the other would kill.
"""
