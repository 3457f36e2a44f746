- id: store
  disabled: true
- insert:
  - { id: sessions, name: jsonl_store, config: { folder: $SESSIONS } }
  - { id: credentials, name: credentials_file, config: { path: $CREDENTIALS }, disabled: $NO_CREDENTIALS }
  - { id: models, name: models }
  - { id: world, name: local_world, config: { workspace: . } }
  - { id: policy, name: sandbox_policy, config: { mode: workspace-write } }
  - { id: commands, name: commands }
  - id: standard
    name: cordis:scope
    config:
    - { id: standard-preset, name: standard, config: { model: $MODEL } }
    - { id: fetch, name: http_fetch }
    - { id: fetch-tool, name: web_fetch_tool }
  - id: minimal
    name: cordis:scope
    config:
    - { id: minimal-preset, name: minimal, config: { model: $MODEL } }
