_target_: readers.idx.read
path: ??? # a folder of MNIST-style files, gzipped or not
flip: false # mirror training images at random
shift: 0 # move them by up to this many pixels
