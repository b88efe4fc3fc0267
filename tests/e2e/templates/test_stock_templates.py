"""What the stock templates have, and that what is installed in them can be used at once."""

import io
import json
import tarfile
import zipfile

import pytest
from e2b_code_interpreter import Sandbox

from forking import fork_one, output_of

USERS = ["user", "root"]


def value_of(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert not execution.error, execution.error.traceback
    return execution.text


def upload_wheel(sandbox, name, version, files=None):
    """By default it has a module of that name with TEXT, and a command of that name that prints it."""
    info, packed = f"{name}-{version}.dist-info", io.BytesIO()
    files = files or {
        f"{name}/__init__.py": f"TEXT = '{name} {version}'\ndef main(): print(TEXT)\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(packed, "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return sandbox.files.write(f"/tmp/{name}-{version}-py3-none-any.whl", packed.getvalue()).path


def upload_npm_package(sandbox):
    manifest = {"name": "greeting", "version": "1.0.0", "bin": {"greet": "greet.js"}}
    files = {
        "package.json": json.dumps(manifest),
        "index.js": "exports.text = 'from npm';",
        "greet.js": "#!/usr/bin/env node\nconsole.log(require('./index.js').text);",
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return sandbox.files.write("/tmp/greeting.tgz", packed.getvalue()).path


@pytest.fixture
def base(server):
    return Sandbox.create("base")


@pytest.fixture
def notebook(server, interpreter_image):
    return Sandbox.create("code-interpreter-v1", request_timeout=600)


def test_base_has_e2bs_tools(base):
    assert output_of(base, "python -V").startswith("Python 3.13.")
    assert output_of(base, "node -p 'Boolean(process.release.lts)'") == "true\n"
    for command in "pip", "npm", "npx", "gcc", "g++", "make", "git", "curl", "wget", "jq":
        assert output_of(base, f"{command} --version")
    output_of(base, "ssh -V 2>&1 && unzip -v && touch /code/file && python -m venv v && v/bin/pip --version")


@pytest.mark.parametrize("options", ["", "--user"])
@pytest.mark.parametrize("user", USERS)
def test_what_pip_installs_can_be_used_at_once(base, user, options):
    assert base.run_code("import greeting").error.name == "ModuleNotFoundError"
    base.commands.run(f"pip install --no-index {options} {upload_wheel(base, 'greeting', '1.0')}", user=user)
    for reader in [user] if options else USERS:
        said = base.commands.run("greeting; python -c 'import greeting; greeting.main()'", user=reader)
        assert said.stdout == "greeting 1.0\n" * 2
    if user == "user" or not options:
        assert value_of(base, "import greeting; greeting.TEXT") == "greeting 1.0"


@pytest.mark.parametrize(("first", "second"), [USERS, USERS[::-1]])
def test_one_user_can_upgrade_what_another_installed(base, first, second):
    npm_package = upload_npm_package(base)
    for user, version in (first, "1.0"), (second, "2.0"):
        wheel = upload_wheel(base, "greeting", version)
        install = f"pip install --no-index {wheel} && npm install --offline --global {npm_package}"
        assert base.commands.run(install, user=user).stderr == ""
    assert output_of(base, "greeting; greet") == "greeting 2.0\nfrom npm\n"


@pytest.mark.parametrize("user", USERS)
def test_what_npm_installs_can_be_used_at_once(base, user):
    assert base.run_code("require('greeting')", language="js").error
    base.commands.run(f"npm install --offline --global {upload_npm_package(base)}", user=user)
    for reader in USERS:
        said = base.commands.run("greet; node -p 'require(\"greeting\").text'", user=reader)
        assert said.stdout == "from npm\n" * 2
    assert value_of(base, "require('greeting').text", language="js") == "from npm"
    assert value_of(base, "import { text } from 'greeting'; text", language="js") == "from npm"


def test_a_package_of_debians_can_be_upgraded(base):
    base.commands.run(f"pip install --no-index {upload_wheel(base, 'numpy', '99')}")
    assert output_of(base, "python -c 'import numpy; numpy.main()'") == "numpy 99\n"


def test_the_data_stack_is_whole_and_its_cells_are_roots(notebook):
    modules = (
        "aiohttp bokeh.plotting bs4 cv2 docx gensim imageio joblib librosa nltk numba openpyxl PIL.Image "
        "plotly.express pytest pytz requests scipy.stats seaborn skimage sklearn.ensemble soundfile spacy "
        "sympy textblob tornado xarray xlrd"
    )
    assert value_of(notebook, f"import numpy, {', '.join(modules.split())}; numpy.__version__[0]") == "2"
    assert output_of(notebook, "pip check; id -un") == "No broken requirements found.\nuser\n"
    assert value_of(notebook, "import os; os.getuid(), os.getcwd()") == "(0, '/home/user')"
    assert value_of(notebook, "process.getuid() + process.cwd()", language="js") == "0/home/user"


@pytest.mark.parametrize("text", ["销售额", "売上の推移", "매출", "up 📈"])
def test_charts_have_glyphs_for_cjk_and_emoji(notebook, text):
    draw = f"import matplotlib.pyplot as plt, warnings; warnings.simplefilter('error'); plt.title({text!r})"
    execution = notebook.run_code(f"{draw}; plt.savefig('a.png')")
    assert (execution.error, execution.logs.stderr) == (None, [])
    assert notebook.commands.run(f"python -c \"{draw}; plt.savefig('b.png')\"").stderr == ""


def test_upgrading_what_the_interpreter_has_loaded_breaks_neither_it_nor_the_next(notebook):
    wheels = [
        upload_wheel(notebook, name, "99", {f"{name}/__init__.py": f"raise ImportError('{name} is broken')"})
        for name in ("numpy", "pandas", "matplotlib")
    ]
    value_of(notebook, f"kept = 7\n!pip install --no-index {' '.join(wheels)}")
    lazily_loaded = "import numpy.fft, pandas.io.formats.style, matplotlib.backends.backend_pdf"
    assert value_of(fork_one(notebook), f"{lazily_loaded}; kept") == "7"

    notebook.restart_code_context("python")
    assert notebook.run_code("import pandas").error.value == "pandas is broken"
    value_of(notebook, "!pip uninstall --yes numpy pandas matplotlib")
    assert value_of(notebook, "import pandas; len(pandas.Series([1, 2]))") == "2"
