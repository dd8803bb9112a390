// All secrets here are made up.
#include "core/base/secrets.h"

#include <catch2/catch.hpp>

#include "core/base/text.h"

namespace watchdog {

using Masking = std::pair<std::string, std::string>;

TEST_CASE("Credentials in prose are masked", "[secrets]") {
  const auto [text, masked] = GENERATE(
      values<Masking>({
          {"cannot reach postgres://me:hunter2@db/runs", "cannot reach postgres://***@db/runs"},
          {"redis://:a/b@c@cache:6379 is down", "redis://***@cache:6379 is down"},
          {"https://a.test/x?page=2&token=abc&sig=d%3D#top",
           "https://a.test/x?page=2&token=***&sig=***#top"},
          {"s3.test/x?X-Amz-Signature=ab12&X-Amz-Date=2",
           "s3.test/x?X-Amz-Signature=***&X-Amz-Date=2"},
          {"sent\nAuthorization: Basic bWU6cHc=\nto a.test", "sent\nAuthorization: ***\nto a.test"},
          {"{'X-Api-Key': 'abc', 'Accept': 'text'}", "{'X-Api-Key': '***', 'Accept': 'text'}"},
          {R"({\"password\": \"a b\", \"n\": 1})", R"({\"password\": \"***", \"n\": 1})"},
          {"refused Bearer abc.def.ghi today", "refused Bearer *** today"},
          {"Config(user=me, password=swordfish)", "Config(user=me, password=***)"},
          {"PGPASSWORD=swordfish psql", "PGPASSWORD=*** psql"},
          {"['hub', '--hf-token', 'swordfish'] failed", "['hub', '--hf-token', '***'] failed"},
          {"['wandb', 'login', '0123456789abcdef0123']", "['wandb', 'login', '***']"},
          {"['curl', '--user', 'me:swordfish'] failed", "['curl', '--user', '***'] failed"},
          {"sshpass -p swordfish scp a b", "sshpass -p *** scp a b"},
          {"mysql -u me -pswordfish runs", "mysql -u me -p*** runs"},
          {"[(b'authorization', b'Token abc')]", "[(b'authorization', b'***')]"},
          {"hub --api-key swordfish --verbose", "hub --api-key *** --verbose"},
          {cat("bad hf_", std::string(34, 'a'), '.'), "bad ***."},
          {cat("bad AKIA", std::string(16, 'A')), "bad ***"},
          {"bad sk-test-0000-made-up-0000", "bad ***"},
          {"bad eyJhbGciOiJub25lIn0.eyJhIjoxfQ.c2ln here", "bad *** here"},
          {"-----BEGIN PRIVATE KEY-----\nabc\n-----END", "-----BEGIN PRIVATE KEY-----***-----END"},
      }));
  CHECK(maskSecrets(text) == masked);
  CHECK(maskSecrets(masked) == masked);
}

TEST_CASE("Credentials in source are masked", "[secrets]") {
  const auto [text, masked] = GENERATE(
      values<Masking>({
          {R"(get("https://a.test/x?token=abc", n))", R"(get("https://a.test/x?token=***", n))"},
          {R"(login(token="swordfish", add=True))", R"(login(token="***", add=True))"},
          {R"(os.environ["WANDB_API_KEY"] = 'abc')", R"(os.environ["WANDB_API_KEY"] = '***')"},
          {R"(env.setdefault("HF_TOKEN", "swordfish"))", R"(env.setdefault("HF_TOKEN", "***"))"},
          {R"(dbPassword: str | None = r"a\"b")", R"(dbPassword: str | None = r"***")"},
          {R"(get(url, auth=("me", "abc")))", R"(get(url, auth=("***", "***")))"},
          {R"(wandb.login(key="0123456789abcdef0123"))", R"(wandb.login(key="***"))"},
          {R"(run("curl -H 'Cookie: a=b; c=d'"))", R"(run("curl -H 'Cookie: ***'"))"},
          {R"(run("docker login -u me -p swordfish"))", R"(run("docker login -u me -p ***"))"},
          {R"(add("--password", default="abc"))", R"(add("--password", default="***"))"},
          {"connect()  # password: swordfish", "connect()  # password: ***"},
      }));
  CHECK(maskSecrets(text, TextKind::Source) == masked);
}

TEST_CASE("Ordinary source is left as it is", "[secrets]") {
  const std::string line = GENERATE(
      "tokenizer = AutoTokenizer.from_pretrained('gpt2', token=args.hf_token)",
      "generate(max_tokens=512, pad_token_id=tokenizer.eos_token_id)",
      R"(tokenizer.pad_token = "<|endoftext|>")", R"(add({"mask_token": "[MASK]"}))",
      R"(if token == "the": next_token = logits.argmax())", "sorted(batch, key=lambda it: it.size)",
      R"(log(key="model.layers.10.self_attn.q_proj.weight"))",
      R"(os.environ["TOKENIZERS_PARALLELISM"] = "false")", R"(columns = ["token", "position"])",
      "attention(query=query, key=key, value=value)", "hf_hub_download_with_retries(repo)",
      R"(connect(password=os.environ["DB_PASSWORD"], host="db"))",
      R"(get(f"https://me:{password}@hub/x?token={token}"))",
      R"(url = "https://hub/x?token=" + token + "&page=2")", R"(password = input("Password: "))",
      R"(run("mkdir -p out && python -u train.py"))", R"(run(["wandb", "login", key]))",
      R"(headers = {"Authorization": f"Bearer {token}"})",
      R"(parser.add_argument("--hf-token", default=None, help="for the hub"))");
  CHECK(maskSecrets(line, TextKind::Source) == line);
}

TEST_CASE("Ordinary prose is left as it is", "[secrets]") {
  const std::string text = GENERATE(
      "TOKENIZERS_PARALLELISM=false", "max_tokens=512, eos_token=50256, pad_token=None",
      "Missing key: encoder.weight", "tcp://[::1]:29500/a@b and https://hub:443/org/model@main",
      "wait timeout after 3000ms, keys: /default_pg/0//cpu//0/1", "password=", "://", "");
  CHECK(maskSecrets(text) == text);
}

TEST_CASE("The value of a secret variable is masked wherever it stands", "[secrets]") {
  noteVariable("DB_PASSWORD", "first-made-up");
  noteVariable("OPENAI_KEY", "second-made-up");
  noteVariable("DATABASE_URL", "postgres://me:third-made-up@db");
  noteVariable("CHAT_WEBHOOK", "https://chat.test/fourth/made/up");
  CHECK(maskSecrets("first-made-up, second-made-up, xthird-made-up") == "***, ***, x***");
  CHECK(maskSecrets("no answer for /fourth/made/up") == "no answer for ***");

  noteVariable("TOKENIZERS_PARALLELISM", "disabled");
  noteVariable("HF_TOKEN_PATH", "/home/me/token");
  noteVariable("TOKEN_BUDGET", "1000000");
  noteVariable("SORT_KEY", "timestamp");
  noteVariable("PWD", "/home/me");
  const std::string plain = "disabled /home/me/token 1000000 timestamp";
  CHECK(maskSecrets(plain) == plain);
}

TEST_CASE("A credential is masked before its text is cut", "[secrets]") {
  CHECK(printable("postgres://me:a-long-made-up-password@db", 20) == "postgres://***@db");
}

// A search that scanned the rest of the text from each of these units would take minutes.
TEST_CASE("Masking takes linear time", "[secrets]") {
  const std::string unit = GENERATE("key=", "://a:b", "eyJ.", "auth=('", "password:", "-", "\\\"");
  std::string text;
  while (text.size() < 200'000) {
    text += unit;
  }
  const Millis began = steadyMillis();
  CHECK(maskSecrets(text).size() <= 2 * text.size());
  CHECK(maskSecrets(text, TextKind::Source).size() <= 2 * text.size());
  CHECK(steadyMillis() - began < 20'000);
}

} // namespace watchdog
