from skipnorm.cli.launch import probe

if __name__ == "__main__":
    probe()
