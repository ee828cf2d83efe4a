task: own_after
custom_dataset: !function questions.counting
test_split: test
output_type: multiple_choice
doc_to_text: "after {{word}} comes"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
