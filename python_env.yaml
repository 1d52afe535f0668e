python: "3.14.8"
dependencies:
  - --constraint constraints.txt
  - .
