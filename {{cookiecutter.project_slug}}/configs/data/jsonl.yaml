_target_: readers.jsonl.read
path: ??? # a JSON object on each line
field: text
tokenizer: ??? # a name on the Hugging Face hub, or a folder
context: 128 # tokens; a longer text is cut
