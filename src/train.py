from skipnorm.cli.launch import train

if __name__ == "__main__":
    train()
