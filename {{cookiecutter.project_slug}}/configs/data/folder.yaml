_target_: readers.folder.read
path: ??? # a folder for each class, with or without train/, val/ and test/ above them
size: 32 # images are resized to size x size
flip: false # mirror training images at random
shift: 0 # move them by up to this many pixels
group: null # true keeps each folder inside a class, such as a patient's, in one split
