_target_: readers.digits.read
