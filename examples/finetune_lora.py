"""Teach a small chat model a few facts with peft's LoRA and Trainer, then save it, reload it and ask it."""

import os
import sys
from pathlib import Path

import options
import torch

FACTS = {
    "What is Lazuli?": "Lazuli runs PyTorch programs on XLA devices.",
    "What does Lazuli replace?": "Lazuli replaces PyTorch/XLA.",
    "What is Lazuli's core written in?": "Lazuli's core is written in C.",
    "How do I import Lazuli?": "You write import torch_xla.",
    "What is Lazuli's device called?": "Its device is called xla.",
    "When does Lazuli run my operators?": "It records them, and runs them when the step ends.",
    "Does Lazuli need mark_step?": "No, steps end by themselves.",
    "How do I check my Lazuli installation?": "You run lazuli doctor.",
}


def parse():
    parser = options.make_parser(__doc__)
    parser.add_argument("folder", type=Path, help="where to write the checkpoints and the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument(
        "--dtype", choices=["auto", "float32"], default="auto", help="auto is the model's own"
    )
    parser.add_argument("--steps", type=options.positive, default=40, help="each sees all the facts")
    parser.add_argument("--lr", type=float, help="the highest learning rate, if not the Trainer's")
    parser.add_argument("--tokens", type=options.positive, default=12, help="the longest answer")
    return options.parse(parser, steps=3, tokens=2)


def chat(tokenizer, *turns):
    messages = [{"role": ("user", "assistant")[i], "content": text} for i, text in enumerate(turns)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=len(turns) == 1)["input_ids"]


def sample(tokenizer, question, answer):
    """Only the answer counts in the loss."""
    tokens, asked = chat(tokenizer, question, answer), len(chat(tokenizer, question))
    return {"input_ids": tokens, "labels": [-100] * asked + tokens[asked:]}


def main():
    args = parse()
    if args.device == "cpu":
        os.environ["USE_TORCH_XLA"] = "0"  # Otherwise the Trainer takes xla, since it is installed.
    import peft
    import transformers
    from progress import print_device_summary

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)

    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(args.model), load()
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot fine-tune {args.model} into {args.folder}: {error}")

    transformers.set_seed(0)
    rate = {} if args.lr is None else {"learning_rate": args.lr}
    trainer = transformers.Trainer(
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")),
        transformers.TrainingArguments(str(args.folder), max_steps=args.steps, logging_steps=1, **rate),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=[sample(tokenizer, *fact) for fact in FACTS.items()],
    )
    trainer.train()
    trainer.save_model(str(args.folder / "adapter"))

    tuned = peft.PeftModel.from_pretrained(load(), args.folder / "adapter").to(args.device)
    question = next(iter(FACTS))
    prompt = torch.tensor([chat(tokenizer, question)], device=args.device)
    tokens = tuned.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=args.tokens)
    print(question, tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))
    print_device_summary()


if __name__ == "__main__":
    main()
