task: own_generate
custom_dataset: !function rows.questions
test_split: test
output_type: generate_until
doc_to_text: "Q: {{question}}\nA:"
doc_to_target: "{{choices[0]}}"
generation_kwargs: {until: ["\n", "."], max_gen_toks: 6, do_sample: false}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
