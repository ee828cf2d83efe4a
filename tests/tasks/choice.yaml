task: own_choice
custom_dataset: !function rows.questions
test_split: test
output_type: multiple_choice
description: "Short answers to easy questions.\n\n"
doc_to_text: "Q: {{question}}\nA:"
doc_to_choice: choices
doc_to_target: 0
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
