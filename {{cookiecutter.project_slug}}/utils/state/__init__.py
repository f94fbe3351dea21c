"""What a checkpoint holds, and the checks of a resume. Read tracked.py, then variables.py.

place          where a run stands: its loop, epoch and step
tracked        the objects that a script hands to its loop
plain          the form in which a checkpoint holds them
randomness     the random generators, and the positions of loaders
passes         opens a pass through a loader again, half way
draws          makes a sampler or a loader draw the same numbers again
saver          gathers and copies the state, so that a thread can write it
forks          puts a fork's settings in force
divergence     notices values that are not finite

variables      saves and puts back all else that the loop has changed
baseline       finds those changes
kinds          the parts of each kind of value
digests        tells whether a large value has changed
packing        turns any value into tensors
merge          decides between a saved value and one that a resume has made differently
figures        saves and puts back what the loop has drawn with pyplot
clocks         moves readings of the clock on
circumstances  what a resume does not share with the attempt that saved
audit          says what would stop a resume, and stops it
witness        checks a resume's first step
interpreter    every trick that depends on how Python works inside
code_watch     holds what is imported against the snapshot
"""
