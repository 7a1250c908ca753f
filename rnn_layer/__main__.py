from rnn_layer.training.cli import main

if __name__ == "__main__":
    main()
