python: "3.11.7"
dependencies:
  - --constraint constraints.txt
  - .
