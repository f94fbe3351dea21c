_target_: readers.tokens.read
path: ??? # a flat file of tokens, or a folder of them: train.bin, val.bin, ...
vocab_size: ???
context: 64 # tokens that the model sees at once
dtype: null # uint16 or uint32; worked out from vocab_size and the file, unless given
scored: 1000000 # the most tokens that a held-out split scores
