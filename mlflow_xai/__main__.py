from mlflow_xai.cli import main

main()
