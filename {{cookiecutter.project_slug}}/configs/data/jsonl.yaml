_target_: readers.jsonl.read
path: ??? # a JSON object on each line, or an array of them: texts, chats or instructions
field: null # your own key for a plain text, or for a list of messages
prompt: null # your own key for the question, or a list of keys to join
answer: null # your own key for the answer
loss_on: answers # or last, for each chat's last one; or all, for the questions' tokens too
tokenizer: ??? # a name on the Hugging Face hub, or a folder
revision: null
context: null # tokens at which to cut an example; null fits the longest
