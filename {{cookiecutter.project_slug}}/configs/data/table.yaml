_target_: readers.table.read
path: ??? # CSV, TSV or Parquet
target: ??? # the column to predict
ignore: [] # columns to leave out
categorical: [] # columns that are labels, although they look like numbers
missing: [] # further words that mean "no value"
also_classes: [] # words such as NA that name a class in the target column
val_path: null # your own splits
test_path: null
group: null # a column such as a patient's ID; each one's rows stay in one split
time: null # a column of dates or numbers; the latest rows validate and test
separator: null # these three are worked out from the file, unless given
decimal: null
encoding: null
