"""What a checkpoint holds, and the checks of a resume. Read tracked.py, then audit.py.

place        where a run stands: its loop, epoch and step
tracked      the objects that a script hands to its loop
plain        state that has no state_dict()
randomness   the random generators, and the positions of loaders
passes       opens a pass through a loader again, half way
draws        makes a sampler or a loader draw the same numbers again
saver        gathers and copies the state, so that a thread can write it
forks        puts a fork's settings in force
divergence   notices values that are not finite

audit        names what a resume would lose, and checks its first step
variables    finds which of the script's variables have changed
marks        tells cheaply whether a value has changed
interpreter  every trick that depends on how Python works inside
code_watch   holds what is imported against the snapshot
"""
