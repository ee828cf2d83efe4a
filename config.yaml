# Every setting, with its default. Use it with: scoreproxy --config config.yaml
# Flags override SCOREPROXY_* variables, which override this file. See docs/settings.md.

upstream: null               # llama-server: :8080, host:port, a URL or a unix socket
listen: 127.0.0.1:8081       # host:port or a unix socket
model: null                  # the GGUF; null takes the one that llama-server names
upstream_flags: null         # llama-server's flags, if its process cannot be seen
upstream_api_key: null       # llama-server's key, for the proxy's own checks only
upstream_api_key_file: null
api_key: null                # what clients must send when there is no upstream
api_key_file: null
allow_unauthenticated_tools: false  # lets anyone who reaches `listen` run llama-server's tools
add_bos: null                # null follows the GGUF; true or false overrides it
verify_model: true           # compare the scorer's model with llama-server's
log_level: info              # debug, info, warning or error

scorer:
  engine: auto               # local; server scores on llama-server itself; auto prefers local
  server_slots: null         # of llama-server's that the server engine may use; null takes all

  # What changes scores. Null mirrors llama-server's flag of that name, or keeps the GGUF's value.
  rope_scaling: null         # none, linear or yarn
  rope_freq_base: null
  rope_freq_scale: null
  yarn_orig_ctx: null
  yarn_ext_factor: null
  yarn_attn_factor: null
  yarn_beta_fast: null
  yarn_beta_slow: null
  longrope: null             # short or long; null goes by the size of llama-server's context
  cache_type_k: null         # f16, q8_0, q4_0 and the others that llama-server takes
  cache_type_v: null
  cache_rotation: null       # false for a quantised cache under LLAMA_ATTN_ROT_DISABLE
  override_kv: null          # KEY=TYPE:VALUE,...
  control_vector: null       # FILE or FILE:SCALE,...
  control_vector_layer_range: null  # FIRST LAST

  # Where the weights go. Null mirrors llama-server's flag of that name.
  device: null               # CUDA0,CUDA1 or none
  split_mode: null           # none, layer, row or tensor
  tensor_split: null         # 3,1
  main_gpu: null
  cpu_moe: null
  n_cpu_moe: null
  override_tensor: null      # PATTERN=CPU,...

  data_parallel_size: 1      # replicas of the model, each on its own devices or cores
  rpc: null                  # HOST:PORT,... of ggml-rpc-servers that only the scorer uses
  gpu_layers: null           # null takes as many as fit; -1 all; 0 opens no device
  device_margin: 1 GiB       # what fitting leaves free on each device
  threads: null              # null takes the physical cores that the process may use
  cache_size: 2 GiB          # host memory for the scores and KV of prefixes
  fast: false                # larger batches; scores then move slightly from run to run
  batch_size: null           # tokens in a batch; null takes 512, or up to 2048 on a GPU with room
  initial_context: 4096      # the context grows from here on demand
  max_context: null          # lowers the limit: llama-server's, or without one the model's
  mmproj: null               # the vision projector's GGUF; null takes llama-server's
  image_min_tokens: null     # for a projector whose images vary in size; null takes llama-server's
  image_max_tokens: null
  repack: true               # faster kernels for some formats, on a private copy of the weights
  idle_timeout: null         # seconds until an unused scorer is unloaded
  load_timeout: 1800         # seconds that loading may take
  stall_timeout: 600         # seconds without a finished batch until it is restarted
  max_loaded: 1              # scorers kept loaded behind a router

fim:
  enabled: true              # false treats the model as one without FIM tokens
  fallback: error            # or drop_suffix, which completes the prefix alone
  order: null                # prefix_first or suffix_first; null asks llama-server
  tokens:                    # an id or a token's text; null takes what libllama finds
    pre: null
    suf: null
    mid: null
    pad: null
    rep: null
    sep: null

rerank:                      # /v1/rerank with a causal model; see docs/labels.md
  template: null             # a Jinja file with {{ query }} and {{ document }}
  labels: null               # such as yes,no; the score is the first one's share

limits:
  body_size: 100 MiB         # of a request that the proxy reads
  body_memory: 1 GiB         # for all bodies at once; a request beyond it waits its turn
  json_depth: 128
  json_values: 1000000       # in one body, not counting token ids
  text_length: 16000000      # characters of a text that is tokenized or detokenized whole
  prompts: 16384             # prompts x samples, or continuations, in one request
  images: 256                # different ones in one request
  image_pixels: 33554432     # of one image; at most twice this
  samples: 128               # n and best_of
  logprobs: 256              # alternatives for each token
  reply_entries: 20000000    # tokens x (alternatives + 1) in one reply
  queued_tokens: 16000000    # tokens of all the requests that wait for a scorer
  client_timeout: 120        # seconds for which a client may neither send nor read, when it should
  health_timeout: 3          # seconds that health, status and metrics wait for llama-server
  upstream_timeout: 300      # seconds that other calls of ours wait for it, unless they generate
