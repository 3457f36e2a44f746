- id: standard
  insert:
  - id: headless
    name: section
    config:
      name: headless
      order: 10
      text: No one can reply while you work, and only your last message is shown. Finish the task, and then answer in full.
