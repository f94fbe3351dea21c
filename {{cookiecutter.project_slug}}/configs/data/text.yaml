_target_: readers.text.read
path: ???
context: 64 # characters that the model sees at once
encoding: null # worked out from the file, unless given
