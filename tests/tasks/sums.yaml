task: own_sums
custom_dataset: !function rows.sums
test_split: test
fewshot_split: shots
num_fewshot: 1
output_type: multiple_choice
doc_to_text: "Sum: {{question}} ="
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
